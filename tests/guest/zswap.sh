# shellcheck shell=dash
# When zswap is turned on, its pool takes the kernel's last free pages, which the reserve and the NBD driver
# need.

# two_heaps STEP...: runs two heaps. The first is incompressible, so zswap passes its pages on to denseram.
# The second makes zswap's pool grow.
two_heaps() {
    rm -f /tmp/full /tmp/go
    heap random 30 fill say:/tmp/full await:/tmp/go verify >/dev/null &
    eventually test -e /tmp/full
    second=0
    heap /dev/vda 170 "$@" >/dev/null || second=$?
    touch /tmp/go
    wait $! || fail "the first heap ended with status $?"
}

if [ "$ROUTE" = nbd-device ]; then
    echo "someone turns it on later: a program may be killed, but no page is lost"
    sends_failed() { dmesg | grep -q 'Request send failed'; }
    denseram create s --size 640M --swap --algorithm lz4 >/dev/null
    echo 1 >"$ZSWAP"
    for _ in $(seq 60); do
        two_heaps fill
        [ $second = 0 ] || [ $second = 137 ] || fail "the second heap ended with status $second"
        if sends_failed; then break; fi
    done
    sends_failed || fail "the driver always got its memory, so this tests nothing"
    echo 0 >"$ZSWAP"
    heap text 220 fill verify
    checked s
    clean_kernel_log
    denseram remove s
    dmesg -c >/dev/null
fi

echo "it is on at first"
echo 1 >"$ZSWAP"
denseram create s --size 640M --swap --algorithm lz4 >/dev/null
for _ in 1 2; do
    two_heaps fill verify
    [ $second = 0 ] || fail "the second heap ended with status $second"
done
no_kills s
clean_kernel_log
