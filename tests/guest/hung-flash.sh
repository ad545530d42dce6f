# shellcheck shell=dash
# While the backing store hangs, freed slots are still dropped and pages are still recompressed. The backing
# store is used again when it recovers. It is played by a second denseram device, in another runtime
# directory, whose worker the test stops.
flash=$(DENSERAM_RUNTIME_DIR=/tmp/other denseram create flash --size 64M --algorithm lz4)
server=$(DENSERAM_RUNTIME_DIR=/tmp/other figure flash worker_pid)
device=$(denseram create s --size 640M --swap --backing "$flash")
mount_cgroups
mkdir "$CGROUPS"/small
echo 16M >"$CGROUPS"/small/memory.max
inside small heap text 64 fill say:/tmp/full await:/tmp/thin thin say:/tmp/thinned await:/tmp/go verify &
eventually test -e /tmp/full

kill -STOP "$server"
says 'gives errors' denseram writeback s --all
denseram status s | grep -q 'warning.*timed out' || fail "status does not tell"
touch /tmp/thin
eventually test -e /tmp/thinned
is_swept() { [ $(($(figure s data_bytes) * 10)) -le $(($(swap_used "$device") * 11)) ]; }
eventually is_swept
denseram compact s 2>&1 | cat
denseram status s | grep -qE '^hot +0 ' || fail "pages were not recompressed"

kill -CONT "$server"
is_written_back() { denseram writeback s --all 2>/dev/null; }
eventually is_written_back
[ "$(figure s backing_bytes)" -gt 0 ] || fail "nothing went to flash"
touch /tmp/go
wait $!
no_kills s
clean_kernel_log
