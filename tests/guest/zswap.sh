# shellcheck shell=dash
# A pool of zswap that starts takes the kernel's last free pages, which the NBD driver needs to send.
denseram create s --size 640M --swap --algorithm lz4 >/dev/null
echo 1 >/sys/module/zswap/parameters/enabled
for _ in $(seq "${ROUNDS:-8}"); do
    # zswap passes these pages on, so the driver is sending while the pool grows.
    heap random 30 fill say:/tmp/full await:/tmp/go verify >/dev/null &
    eventually test -e /tmp/full
    heap /dev/vda 170 fill verify >/dev/null
    touch /tmp/go
    wait $!
    rm /tmp/full /tmp/go
done
echo "measured: $(dmesg | grep -c 'Request send failed') sends failed"
no_kills s
checked s
clean_kernel_log
