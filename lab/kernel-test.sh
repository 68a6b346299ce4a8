#!/usr/bin/env bash
# Runs tests in guests with Debian's kernels: the suites `native` and `hostports`, and every test
# that needs a guest of its own.
#
#   lab/kernel-test.sh KERNEL...     all of those, on each kernel
#   lab/kernel-test.sh --quick       a few, on the oldest kernel that can be fetched
set -euo pipefail
cd "$(dirname "$0")/.."

# Emulation is slow, so these are left out: tests of Go's plugins or of containerd, tests that the
# kernel has no part in, and tests of hundreds of calls or of bandwidth. Release 0.1's table
# does not load on the older kernels.
readonly left_out=(
    ::go containerd switching:: are_gos of_go nomad:: soak:: delegation:: front_door:: shim::
    differential:: checks:: parallel_ a_range_of_ports killed_add undoes_itself iperf3 old_table::
)
readonly quick=(matrix::Reloaded left_alone::pods_first stopped_call_blocks_and_undoes_nothing::sendto)

# Prints the path of each suite of netns-tests that can be named, as `SUITE PATH`.
build_suites() {
    cargo build --locked --workspace
    cargo test --locked --workspace --test '*' --no-run --message-format json-render-diagnostics |
        jq -r 'select(.target.kind == ["test"] and (.target.src_path | contains("/netns-tests/tests/"))) |
            "\(.target.name) \(.executable)"'
}

# job KERNEL TITLE COMMAND...: runs a command once a core is free, and prints its output in one piece.
running=0 failed=0
job() {
    ((running < $(nproc))) || await_job
    running=$((running + 1))
    (
        status=0
        output=$(LAB_KERNEL=$1 "${@:3}" 2>&1) || status=$?
        printf '\n== Linux %s: %s\n%s\n' "$1" "$2" "$output"
        exit "$status"
    ) &
}

await_job() {
    wait -n || failed=$((failed + 1))
    running=$((running - 1))
}

# in_one_guest KERNEL SUITE FILTER...: the guest boots once for all of these tests.
in_one_guest() {
    local skips=(--skip in_a_guest) name
    for name in "${left_out[@]}"; do skips+=(--skip "$name"); done
    # shellcheck disable=SC2016 # the guest's shell expands these
    job "$1" "$2" lab/guest.sh "$1" bash -c 'modprobe br_netfilter
        for filter in "${@:3}"; do $1 $2 --test-threads 2 "$filter" || failed=1; done
        exit "${failed:-0}"' - "${suites[$2]}" "${skips[*]}" "${@:3}"
}

# in_own_guests KERNEL FILTER
in_own_guests() {
    local suite
    for suite in "${!suites[@]}"; do
        [[ -z $("${suites[$suite]}" --list "$2") ]] ||
            job "$1" "$suite, in guests of their own" "${suites[$suite]}" --test-threads 1 "$2"
    done
}

(($#)) || {
    echo "usage: kernel-test.sh KERNEL... | --quick" >&2
    exit 2
}
built=$(build_suites)
declare -A suites
while read -r suite path; do suites[$suite]=$path; done <<<"$built"
export LAB_BUILT="cni-shim cni-shim-plugins cni-shim-lab"

if [[ $1 == --quick ]]; then
    kernel=5.10
    scripts/setup-lab.sh qemu-system "linux-$kernel"
    [[ -d target/lab/linux-$kernel ]] || { kernel=6.1 && scripts/setup-lab.sh "linux-$kernel"; }
    in_one_guest "$kernel" hostports "${quick[@]}"
    in_own_guests "$kernel" first_pod_after_boot
else
    scripts/setup-lab.sh qemu-system "${@/#/linux-}"
    for kernel; do
        if [[ ! -d target/lab/linux-$kernel ]]; then
            echo "skipped: Linux $kernel could not be fetched"
            continue
        fi
        in_one_guest "$kernel" hostports ''
        in_own_guests "$kernel" in_a_guest
        in_one_guest "$kernel" native ''
    done
fi
while ((running)); do await_job; done
((failed == 0)) || {
    echo "kernel-test: $failed of the runs above failed" >&2
    exit 1
}
