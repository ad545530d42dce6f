# shellcheck shell=dash
# Heaps that fit are not killed, although each processor keeps up to 1 MiB of the last free pages for itself.
denseram create s --size 2G --swap >/dev/null
# Lock most of RAM, so that small heaps are enough to fill the rest.
heap random 490 fill lock say:/tmp/locked await:/tmp/done >/dev/null &
locked=$!
eventually test -e /tmp/locked
for _ in 1 2 3 4 5 6; do
    heap /dev/vda 150 fill &
    heap /dev/vda 150 fill
    wait $!
    no_kills s
done
touch /tmp/done
wait "$locked"
page_lists_fit
clean_kernel_log
