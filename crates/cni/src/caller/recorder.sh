#!/bin/sh
# A plugin for the caller's tests. It notes the call beside the link that it was run by.
echo "$CNI_COMMAND ${0##*/}" >>"${0%/*}/calls"
cat >"$0.$CNI_COMMAND"
env >"$0.env"
# shellcheck source=/dev/null
. "$0.sh"
