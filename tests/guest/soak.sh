# shellcheck shell=dash
# One boot of tools/soak: two heaps and a disk under load, while SEED picks the blows.
state=$SEED
# roll N: sets `rolled` to a number below N.
roll() { state=$(((state * 1103515245 + 12345) % 2147483648)) && rolled=$((state / 65536 % $1)); }
pick() { roll $# && shift "$rolled" && picked=$1; }
roll 2 && roll 2

pick auto auto auto lz4 zstd && flags="--algorithm $picked"
pick "" "--backing /dev/vdb" "--backing /dev/vdb --limit 36M --backing-size 192M" && backing=$picked flags="$flags $picked"
pick 0 0 0 1 && echo "$picked" >/sys/module/zswap/parameters/enabled
echo "soak: $flags, zswap $picked"
# shellcheck disable=SC2086
denseram create s --size 640M --swap $flags >/dev/null
disk=$(denseram create d --size 64M)

export SEED
pick text text random
[ "$picked" = random ] && small=30 || small=60
heap /dev/vda 130 fill until:/tmp/stop verify >/dev/null &
loads=$!
heap "$picked" "$small" fill until:/tmp/stop thin verify >/dev/null &
loads="$loads $!"
copy_and_compare() {
    for start in $(seq 0 7 500); do
        dd if=/dev/vda of=/tmp/piece bs=256k skip=$((start * 4)) count=4 iflag=direct
        dd if=/tmp/piece of="$disk" bs=256k seek=$((start % 16 * 4)) oflag=direct
        dd if="$disk" bs=256k skip=$((start % 16 * 4)) count=4 iflag=direct | cmp - /tmp/piece
        [ ! -e /tmp/stop ] || return 0
    done 2>/dev/null
}
copy_and_compare &
loads="$loads $!"

sleep 4
for _ in $(seq 10); do
    pick s s s d && name=$picked
    pick worker worker starved starved twice keeper upgrade algorithm compact writeback freeze
    printf '%s:%s ' "$name" "$picked"
    case $picked in
        worker | keeper) kill_and_wait "$name" "${picked}_pid" ;;
        twice)
            keeper=$(figure "$name" keeper_pid)
            kill_children "$keeper"
            roll 200 && usleep "${rolled}000"
            kill_children "$keeper"
            ;;
        starved)
            # A new program takes every page that is freed. Only flash has room for all of it.
            keeper=$(figure s keeper_pid)
            [ "$backing" ] && greed=60 || greed=15
            heap random "$greed" fill >/dev/null &
            roll 1000 && usleep "$((1000 + rolled))000"
            kill_children "$keeper"
            wait $! || fail "the greedy program ended with status $?"
            ;;
        upgrade) denseram upgrade "$name" ;;
        algorithm) pick auto lz4 zstd:2 && denseram set "$name" --algorithm "$picked" ;;
        # The order goes on after its client is gone, and so meets the next blows.
        compact) timeout 1 denseram compact "$name" >/dev/null 2>&1 || true ;;
        writeback) timeout 1 denseram writeback s --all >/dev/null 2>&1 || true ;;
        freeze) freeze_once || true ;;
    esac
    roll 1000 && usleep "${rolled}000"
done
echo

touch /tmp/stop
for load in $loads; do wait "$load" || fail "a load ended with status $?"; done
[ "$(figure s damaged_reads)$(figure d damaged_reads)" = 00 ] || fail "a page was damaged"
no_kills s
clean_kernel_log
