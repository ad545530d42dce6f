# shellcheck shell=dash
# Swap that the last release made, and has filled in every tier, is upgraded under load. `released` is
# that release's program.
format_is() { [ "$(figure s format)" = "$1" ]; }
serves() { [ "$(readlink "/proc/$(figure s worker_pid)/exe")" = "/usr/bin/$1" ] || fail "$1 does not serve"; }

released create s --size 640M --swap --backing /dev/vdb --force >/dev/null
heap /dev/vda 40 fill await:/tmp/stop verify &
still=$!
heap /dev/vda 200 fill say:/tmp/filled until:/tmp/stop verify &
busy=$!
eventually test -e /tmp/filled
released writeback s --idle 8s >/dev/null
released compact s >/dev/null
[ "$(figure s dictionaries)" -gt 0 ] && [ "$(figure s backing_bytes)" -gt 0 ] || fail "a tier is empty"

# The new worker opens the store, and then cannot start a thread.
worker=$(figure s worker_pid)
strace -f -qq -o /dev/null -p "$worker" -e inject=clone3:error=EAGAIN &
eventually grep -q '^TracerPid:.[1-9]' "/proc/$worker/status"
says "the old one goes on" denseram upgrade s
serves released
sleep 3
# Only a store that is still of format 1 lets the old program attach again.
released upgrade s

denseram upgrade s
serves denseram
eventually format_is 2
says "the store has format 2" released upgrade s
sleep 3
denseram compact s >/dev/null
kill_and_wait s worker_pid
checked s
touch /tmp/stop
wait $still
wait $busy
no_kills s
released remove s
clean_kernel_log
