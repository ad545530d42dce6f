# shellcheck shell=dash
# A pool of zswap that starts takes the kernel's last free pages, which the reserve and the NBD driver need.
# zswap passes the first heap's pages on, so they are being written while its pool grows.
two_heaps() {
    rm -f /tmp/full /tmp/go
    heap random 30 fill say:/tmp/full await:/tmp/go verify >/dev/null &
    eventually test -e /tmp/full
    second=0
    heap /dev/vda 170 fill verify >/dev/null || second=$?
    touch /tmp/go
    wait $! || fail "the first heap ended with status $?"
}

echo 1 >"$ZSWAP"
denseram create s --size 640M --swap --algorithm lz4 >/dev/null
for _ in 1 2; do
    two_heaps
    [ $second = 0 ] || fail "the second heap ended with status $second"
done
no_kills s
[ "$ROUTE" = nbd-device ] || exit 0

echo "someone turns it on again: a program may be killed, but no page is lost"
echo 1 >"$ZSWAP"
for _ in $(seq 20); do
    two_heaps
    [ $second = 0 ] || [ $second = 137 ] || fail "the second heap ended with status $second"
    if dmesg | grep -q 'Request send failed'; then break; fi
done
dmesg | grep -q 'Request send failed' || fail "the driver always got its memory, so this tests nothing"
echo 0 >"$ZSWAP"
heap /dev/vda 240 fill verify
checked s
clean_kernel_log
