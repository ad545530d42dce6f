//! Tests of the FUSE server against the real kernel. They need root.

use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;
use std::thread;

use denseram_linux::counting::allocations;
use denseram_linux::machine::kernel_version;
use denseram_linux::memory::Buffer;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{FallocateFlags, fallocate};

use super::reader::BUFFER_BYTES;
use super::{
    FIRST_KERNEL_WITH_RESEND, FuseMount, FuseServer, answer_init, attach_loop,
    clone_fuse_descriptor, detach_loop, wire,
};
use crate::test_export::{SIZE, empty_export, full_export, noise};
use crate::{BlockOperation, Export};

fn mount() -> FuseMount {
    FuseMount::new(SIZE).expect("this test needs root and /dev/fuse; run tools/test as root")
}

fn start(export: &Export, mount: &FuseMount, resumed: bool) -> FuseServer {
    let journal =
        (kernel_version() < FIRST_KERNEL_WITH_RESEND).then(|| Buffer::new(BUFFER_BYTES).unwrap());
    let device = mount.connection.try_clone().unwrap();
    FuseServer::start(export.clone(), device, resumed, journal).unwrap()
}

/// An attached loop device, used with direct I/O.
struct TestLoopDevice {
    path: PathBuf,
    label: String,
}

impl TestLoopDevice {
    fn attach(mount: &FuseMount) -> Self {
        let label = format!("denseram-test-{:x}", fastrand::u64(..));
        let path = attach_loop(mount.root.as_fd(), &label, wire::BLOCK).unwrap();
        Self { path, label }
    }

    fn open(&self) -> File {
        let mut options = File::options();
        options.read(true).write(true).custom_flags(libc::O_DIRECT);
        options.open(&self.path).unwrap()
    }

    fn write(&self, offset: u64, data: &[u8]) -> std::io::Result<()> {
        let mut aligned = Buffer::new(data.len())?;
        aligned.copy_from_slice(data);
        self.open().write_all_at(&aligned, offset)
    }

    fn read(&self, offset: u64, length: usize) -> Vec<u8> {
        let mut aligned = Buffer::new(length).unwrap();
        self.open().read_exact_at(&mut aligned, offset).unwrap();
        aligned.to_vec()
    }

    fn fact(&self, name: &str) -> String {
        let directory = PathBuf::from("/sys/block").join(self.path.file_name().unwrap());
        let text = fs::read_to_string(directory.join(name)).unwrap_or_default();
        text.trim().into()
    }

    fn is_attached(&self) -> bool {
        self.fact("loop/backing_file").contains(&self.label)
    }
}

impl Drop for TestLoopDevice {
    fn drop(&mut self) {
        detach_loop(&self.path, &self.label).unwrap();
    }
}

/// Runs `script` against a server with one reader, and returns how many allocations that reader made.
fn allocations_during(
    export: &Export,
    mount: &FuseMount,
    script: impl FnOnce(&TestLoopDevice),
) -> u64 {
    answer_init(&mount.connection, SIZE).unwrap();
    let server =
        FuseServer::without_readers(export, mount.connection.try_clone().unwrap()).unwrap();
    let mut reader = server.reader(export).unwrap();
    let counter = thread::spawn(move || {
        let before = allocations();
        reader.serve();
        allocations() - before
    });
    script(&TestLoopDevice::attach(mount));
    drop(server);
    counter.join().unwrap()
}

#[test]
#[ignore = "needs root, /dev/fuse and the loop driver"]
fn writes_reads_and_both_kinds_of_zeroing_work_and_allocate_nothing() {
    let mount = mount();
    let count = allocations_during(&empty_export(), &mount, |disk| {
        assert_eq!(disk.fact("loop/dio"), "1");
        assert_eq!(disk.fact("size"), (SIZE / 512).to_string());
        assert_eq!(disk.fact("queue/discard_granularity"), "4096");
        let mut model = noise(1, 3 << 20);
        let base = SIZE - model.len() as u64;
        disk.write(base, &model).unwrap();
        for (mode, at) in [
            (FallocateFlags::PUNCH_HOLE, 4096),
            (FallocateFlags::ZERO_RANGE, 1 << 20),
        ] {
            fallocate(
                disk.open(),
                mode | FallocateFlags::KEEP_SIZE,
                base + at,
                8192,
            )
            .unwrap();
            model[at as usize..][..8192].fill(0);
        }
        disk.open().sync_all().unwrap();
        assert!(disk.read(base, model.len()) == model);
        assert_ne!(disk.fact("queue/write_zeroes_max_bytes"), "0");
    });
    assert_eq!(count, 0);
}

#[test]
#[ignore = "needs root, /dev/fuse and the loop driver"]
fn a_write_that_waits_for_room_delays_no_read_and_allocates_nothing() {
    let mount = mount();
    let (export, gate) = full_export();
    let count = allocations_during(&export, &mount, |disk| {
        thread::scope(|scope| {
            let write = scope.spawn(|| disk.write(SIZE / 2, &noise(9, 512 << 10)));
            gate.await_write();
            let page = disk.read(4096, 4096);
            gate.open(false);
            assert!(page == noise(1, 4096));
            assert!(write.join().unwrap().is_err());
        });
    });
    assert_eq!(count, 0);
    gate.assert_blocking_queue_never_allocated();
}

#[test]
#[ignore = "needs root, /dev/fuse and the loop driver"]
fn a_write_goes_through_once_room_has_come() {
    let mount = mount();
    let (export, gate) = full_export();
    let _server = start(&export, &mount, false);
    let disk = TestLoopDevice::attach(&mount);
    thread::scope(|scope| {
        scope.spawn(|| disk.write(SIZE / 2, &noise(9, 4 << 20)).unwrap());
        gate.await_write();
        export.store.handle().unwrap().discard(0, SIZE / 2).unwrap();
        gate.open(true);
    });
    assert!(disk.read(SIZE / 2, 4 << 20) == noise(9, 4 << 20));
}

/// Acts as a server that dies with its first write unanswered. Returns the buffer that holds the write.
fn die_with_a_write_unanswered(device: BorrowedFd) -> Buffer {
    rustix::io::ioctl_fionbio(device, true).unwrap();
    let mut buffer = Buffer::new(BUFFER_BYTES).unwrap();
    loop {
        let message = &mut buffer[BUFFER_BYTES - wire::MAX_DATA - wire::WRITE_HEAD..];
        poll(&mut [PollFd::new(&device, PollFlags::IN)], None).unwrap();
        let length = rustix::io::read(device, &mut *message).unwrap();
        match wire::parse(device, &message[..length], SIZE) {
            Some((_, request)) if request.operation == BlockOperation::Write => return buffer,
            Some((unique, _)) => unique.reply(device, Err(rustix::io::Errno::IO)),
            None => {}
        }
    }
}

#[test]
#[ignore = "needs root, /dev/fuse and the loop driver"]
fn a_dead_servers_write_is_executed_again_unless_its_descriptor_was_closed() {
    let mount = mount();
    let export = empty_export();
    let mut server = start(&export, &mount, false);
    let disk = TestLoopDevice::attach(&mount);
    let must_journal = kernel_version() < FIRST_KERNEL_WITH_RESEND;
    for (seed, is_closed, has_journal) in
        [(1, true, true), (2, false, true), (3, false, must_journal)]
    {
        drop(server);
        let device = clone_fuse_descriptor(mount.connection.as_fd()).unwrap();
        server = thread::scope(|scope| {
            let write = scope.spawn(|| disk.write(0, &noise(seed, 4096)));
            let journal = Some(die_with_a_write_unanswered(device.as_fd())).filter(|_| has_journal);
            let device = Some(device).filter(|_| !is_closed);
            let device = device.unwrap_or_else(|| mount.connection.try_clone().unwrap());
            let server = FuseServer::start(export.clone(), device, true, journal).unwrap();
            assert_eq!(write.join().unwrap().is_err(), is_closed);
            server
        });
        assert_eq!(disk.read(0, 4096) != noise(seed, 4096), is_closed);
    }
}

#[test]
#[ignore = "needs root, /dev/fuse and the loop driver"]
fn only_its_own_label_detaches_a_device_even_with_the_server_gone() {
    let mount = mount();
    let server = start(&empty_export(), &mount, false);
    let disk = TestLoopDevice::attach(&mount);
    disk.write(0, &noise(1, 4096)).unwrap();
    detach_loop(&disk.path, "denseram-someone-else").unwrap();
    assert!(disk.is_attached());
    drop((server, mount));
    detach_loop(&disk.path, &disk.label).unwrap();
    assert!(!disk.is_attached());
}
