# shellcheck shell=dash
# Kept directories on f2fs, which few build machines can mount: the model test, and then case folding.
modprobe -a crc32c_generic crc32_generic ext4 f2fs loop
mkdir -p /etc /work
ln -s /proc/mounts /etc/mtab
cd /work || exit
outcomes=$(DENSERAM_RUNTIME_DIR=/run/denseram python3 "$MODEL" denseram k "${SEED:-1}" "${ROUNDS:-20}" f2fs)
[ "$outcomes" = "done new old" ] || fail "the model saw only: $outcomes"

truncate -s 128M folding
mkfs.f2fs -q -O casefold -C utf8 folding
/usr/bin/mount -o loop folding disk
mkdir -p disk/k/folded
/usr/bin/chattr +F disk/k/folded
says 'ignores the case of names' denseram create k --size 32M --mount disk/k/folded --persist
denseram create k --size 32M --mount disk/k --persist >/dev/null
echo first >disk/k/folded/name
echo second >disk/k/folded/NAME
[ "$(cat disk/k/folded/name)" = second ] || fail "the folded directory was not passed through"
denseram remove k
[ "$(cat disk/k/folded/*)" = second ] || fail "its file is wrong"
clean_kernel_log
