# Everything is compiled as the user. Only what needs root is run through sudo.
export LAB_SUDO := 1
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

.PHONY: build test install-test installed lint kernel-test soak nomad-test bench demo lab

# Static, as in a release: the plugins start faster, and both programs run in any pod's root.
build:
	cargo rustc --locked --release --package cni-shim -- -Ctarget-feature=+crt-static
	cargo rustc --locked --release --package cni-shim-plugins -- -Ctarget-feature=+crt-static

# LAB_BUILT keeps the suites from building each program again, with other features.
test: lab
	cargo build --locked --workspace
	LAB_BUILT="cni-shim cni-shim-plugins cni-shim-lab" cargo test --locked --workspace --no-fail-fast

# The last commit, as `cargo install` builds it, must have the same entry and pass the same tests.
install-test: installed lab
	LAB_SHIM="$(CURDIR)/target/installed/bin/cni-shim" cargo test --locked --package conformance

# Cargo takes what it built from one commit for fresh at the next, so that goes first.
installed:
	rm -rf target/installed/build/release/.fingerprint/cni-shim-*
	cargo install --locked --git "file://$(CURDIR)" --rev "$$(git rev-parse HEAD)" --force \
		--root target/installed --target-dir target/installed/build cni-shim cni-shim-plugins

lint:
	scripts/setup-lab.sh packages
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	git ls-files -z '*.sh' '*/postinst' .ci/run | xargs -0 shellcheck

# What `make build` gives, on Debian's kernels. `make kernel-test KERNELS=6.1` takes one of them.
kernel-test: KERNELS = 5.10 6.1 6.12
kernel-test: lab build
	LAB_SHIM="$(CURDIR)/target/release/cni-shim" LAB_NATIVE="$(CURDIR)/target/release/cni-shim-plugins" \
		lab/kernel-test.sh $(KERNELS)

# Every test that has `soak` in its name, at its full count.
soak: lab
	cargo build --locked --workspace
	LAB_SOAK=1 cargo test --locked --workspace --no-fail-fast --test '*' soak

# Nomad is large and comes from conda-forge, so `make test` skips this unless it is on PATH.
nomad-test: lab
	packaging/tools.sh nomad
	PATH="$(CURDIR)/target/tools/nomad/bin:$$PATH" \
		cargo test --locked --package netns-tests --test native nomad::

# `make bench BENCH=native` runs one of them.
bench: BENCH = *
bench: lab build
	scripts/setup-lab.sh netavark
	LAB_SHIM="$(CURDIR)/target/release/cni-shim" \
		cargo bench --locked --package netns-tests --bench '$(BENCH)'

# `make demo PLUGINS=go` downloads two releases of the Go plugins, and shows those.
demo: PLUGINS = native
demo:
	scripts/setup-lab.sh $(if $(filter go,$(PLUGINS)),plugins-1.1 plugins-1.9,packages)
	cargo build --locked --package cni-shim --package cni-shim-plugins --package cni-shim-lab
	$(SUDO) lab/node.sh --keep "$(CURDIR)" scripts/demo.sh "$(PLUGINS)"

lab:
	scripts/setup-lab.sh

include packaging/dist.mk
