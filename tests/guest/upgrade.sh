# shellcheck shell=dash
# An earlier release creates swap and fills every tier, and is then upgraded under load. `released` is the
# earlier release's program.
serves() { [ "$(readlink "/proc/$(figure s worker_pid)/exe")" = "/usr/bin/$1" ] || fail "$1 does not serve"; }

export TERM=dumb
released create s --size 640M --swap --backing /dev/vdb --force >/dev/null
heap /dev/vda 30 fill say:/tmp/first await:/tmp/stop verify &
still=$!
eventually test -e /tmp/first
heap /dev/vda 135 fill say:/tmp/second await:/tmp/go until:/tmp/stop verify &
busy=$!
eventually test -e /tmp/second
released writeback s --all >/dev/null
# This heap is larger than the RAM that the writeback has freed, so more pages are swapped out.
heap /dev/vda 50 fill
released compact s >/dev/null
[ "$(denseram status s | awk '$1 == "cold" { print $2 }')" -gt 0 ] && [ "$(figure s dictionaries)" -gt 0 ] && [ "$(figure s backing_bytes)" -gt 0 ] || fail "a tier is empty"

touch /tmp/go

# The new keeper inherits this limit on its data segment. The limit lets the keeper start, but not its worker.
prlimit --pid "$(figure s worker_pid)" --data=1400000
says "the old one goes on" denseram upgrade s
dmesg | grep -q 'cannot start a worker' || fail "the upgrade did not get as far as a worker"
serves released
sleep 3
# The old program can attach again only if the failed upgrade left the store in the old format.
released upgrade s

denseram upgrade s
serves denseram
[ "$(figure s format)" = 3 ] || fail "the format was not raised"
says "the upgrade is refused" released upgrade s
sleep 3
denseram compact s >/dev/null
[ "$(denseram status s | awk '$1 == "difference" { print $2 }')" -gt 0 ] || fail "no page became a difference"
kill_and_wait s worker_pid
kill_both s
checked s
touch /tmp/stop
wait $still
wait $busy
no_kills s
denseram remove s
nothing_is_left
clean_kernel_log
