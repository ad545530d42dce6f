//! Lists and reads the anonymous pages that processes have in RAM, through `/proc`.
//!
//! No process is stopped or traced. A page is read only if `pagemap` has just shown it in RAM, so that
//! reading does not swap it in. Reading `/proc/PID/mem` keeps copy-on-write pages shared, whereas
//! `process_vm_readv` would copy them.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::rc::Rc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use denseram_linux::meminfo::ProcFile;
use denseram_linux::process::stat_field;
use denseram_size::{self as size, GIB, MIB};
use denseram_store::PAGE;
use rustix::param::page_size;
use zerocopy::IntoBytes;

use super::limits::Limits;
use super::listing::PageListing;
use super::population::PageSource;
use super::processes::Processes;

/// The bits of a `pagemap` entry. Only root sees the frame number.
const PRESENT: u64 = 1 << 63;
const FILE_OR_SHARED: u64 = 1 << 61;
const EXCLUSIVE: u64 = 1 << 56;
const FRAME: u64 = (1 << 55) - 1;
const ENTRIES_PER_READ: usize = 8192;

pub struct ProcessMemory {
    pagemap: File,
    memory: File,
}

impl ProcessMemory {
    pub fn open(pid: u32) -> io::Result<Self> {
        Ok(Self {
            pagemap: File::open(format!("/proc/{pid}/pagemap"))?,
            memory: File::open(format!("/proc/{pid}/mem"))?,
        })
    }

    /// Reads the memory at `address` into `pages`. Fails if any of the pages is no longer in RAM.
    pub fn read(&self, address: u64, pages: &mut [u8]) -> io::Result<()> {
        let mut entries = vec![0; pages.len().div_ceil(page_size())];
        self.look_up(address, &mut entries)?;
        if !entries.iter().all(|&entry| is_anonymous(entry)) {
            return Err(io::Error::other("the pages have left RAM"));
        }
        self.memory.read_exact_at(pages, address)
    }

    fn look_up(&self, address: u64, entries: &mut [u64]) -> io::Result<()> {
        let offset = address / page_size() as u64 * size_of::<u64>() as u64;
        self.pagemap.read_exact_at(entries.as_mut_bytes(), offset)
    }
}

fn is_anonymous(entry: u64) -> bool {
    entry & (PRESENT | FILE_OR_SHARED) == PRESENT
}

/// One mapping from `/proc/PID/smaps`. Sizes are in bytes.
#[derive(Default)]
struct Mapping {
    addresses: Range<u64>,
    anonymous: u64,
    shared: u64,
    is_locked: bool,
}

impl Mapping {
    /// True for a huge, almost empty mapping, such as a sanitizer's shadow memory. These are listed last,
    /// because reading their `pagemap` could use up the time limit.
    fn is_sparse(&self) -> bool {
        self.addresses.end - self.addresses.start > GIB.max(256 * self.anonymous)
    }
}

/// The mappings of process `pid` that have anonymous pages.
fn mappings(pid: u32) -> io::Result<Vec<Mapping>> {
    let (mut found, mut mapping) = (Vec::new(), Mapping::default());
    for line in BufReader::new(File::open(format!("/proc/{pid}/smaps"))?).split(b'\n') {
        let line = line?;
        let line = String::from_utf8_lossy(&line);
        let (name, rest) = line.split_once(' ').unwrap_or_default();
        let bytes = || size::parse(rest).unwrap_or(0);
        match name {
            "Anonymous:" => mapping.anonymous = bytes(),
            "Shared_Clean:" | "Shared_Dirty:" => mapping.shared += bytes(),
            // `VmFlags` is the last line of each mapping.
            "VmFlags:" => {
                mapping.is_locked = rest.split(' ').any(|flag| flag == "lo");
                found.extend(Some(std::mem::take(&mut mapping)).filter(|it| it.anonymous > 0));
            }
            _ => {
                let address = |text| u64::from_str_radix(text, 16).ok();
                let range = name.split_once('-');
                if let Some((start, end)) = range.and_then(|it| address(it.0).zip(address(it.1))) {
                    mapping.addresses = start..end;
                }
            }
        }
    }
    Ok(found)
}

/// The start address of the stack, which is the same in processes that were forked from one another. `None`
/// if it cannot be read.
fn family(pid: u32) -> Option<u64> {
    const START_OF_STACK: usize = 25;
    stat_field(pid, START_OF_STACK)
}

struct MemoryLister {
    listing: PageListing,
    deadline: Instant,
    /// A bitmap of the shared pages that have been counted, since swap would hold each only once. A page is
    /// identified by its frame number, or without root by its process family and its address.
    seen: HashMap<(u64, u64), [u64; 8]>,
    sparse: Vec<(u32, Mapping)>,
    /// The bytes left out because they are locked, in swap, or were not listed in time.
    locked: u64,
    swapped: u64,
    late: u64,
}

pub(super) fn list(chosen: &Processes, limits: &Limits) -> Result<PageListing> {
    let meminfo = ProcFile::open("/proc/meminfo").context("/proc is not mounted")?;
    let mut lister = MemoryLister {
        listing: PageListing::new(limits),
        deadline: Instant::now() + limits.listing,
        seen: HashMap::new(),
        sparse: Vec::new(),
        locked: 0,
        swapped: 0,
        late: 0,
    };
    let (mut denied, mut denied_bytes) = (0, 0);
    for pid in chosen.ids()? {
        let status = ProcFile::open(format!("/proc/{pid}/status"));
        let [bytes, swapped] = status.map_or([0; 2], |it| it.read(["RssAnon", "VmSwap"]));
        lister.swapped += swapped;
        if bytes == 0 {
            continue;
        }
        // Any other error means that the process has exited.
        if (lister.add_process(pid, bytes))
            .is_err_and(|it| it.kind() == ErrorKind::PermissionDenied)
        {
            (denied, denied_bytes) = (denied + 1, denied_bytes + bytes);
        }
    }
    for (pid, mapping) in std::mem::take(&mut lister.sparse) {
        let _ = ProcessMemory::open(pid)
            .and_then(|process| lister.add_mapping(pid, &process, &mapping));
    }

    let mut listing = lister.listing;
    let remedy = match rustix::process::geteuid().is_root() {
        true => "that even root may not read",
        false => "that only root may read; run it with sudo",
    };
    let denied = size::counted(denied, "process", "processes");
    let shared = if chosen.is_everything() {
        meminfo.read(["Shmem"])[0]
    } else {
        0
    };
    let too_late = format!("that was not listed in {} s", limits.listing.as_secs());
    for (bytes, least, what) in [
        (denied_bytes, 1, &*format!("in {denied} {remedy}")),
        (lister.late, 1, &too_late),
        (
            lister.swapped,
            1,
            "in swap, since reading it would swap it in",
        ),
        (lister.locked, MIB, "that is locked, and is never swapped"),
        (shared, MIB, "of shared memory and tmpfs"),
    ] {
        if bytes >= least {
            let bytes = size::format(bytes);
            listing.notes.push(format!("Left out: {bytes} {what}."));
        }
    }
    ensure!(
        listing.population.pages() > 0,
        "there is no anonymous memory to estimate from. {}",
        listing.notes.join(" ")
    );
    Ok(listing)
}

impl MemoryLister {
    fn add_process(&mut self, pid: u32, bytes: u64) -> io::Result<()> {
        let process = ProcessMemory::open(pid)?;
        if Instant::now() >= self.deadline {
            self.late += bytes;
            return Ok(());
        }
        for mapping in mappings(pid)? {
            if mapping.is_locked {
                self.locked += mapping.anonymous;
            } else if mapping.is_sparse() {
                self.sparse.push((pid, mapping));
            } else {
                self.add_mapping(pid, &process, &mapping)?;
            }
        }
        self.listing.sources += 1;
        Ok(())
    }

    fn add_mapping(
        &mut self,
        pid: u32,
        process: &ProcessMemory,
        mapping: &Mapping,
    ) -> io::Result<()> {
        let (source, page) = (Rc::new(PageSource::Process(pid)), page_size() as u64);
        let family = (mapping.shared > 0).then(|| family(pid).unwrap_or(pid.into()));
        let (mut address, mut unseen) = (mapping.addresses.start, mapping.anonymous);
        let mut entries = Vec::new();
        while address < mapping.addresses.end && (unseen > 0 || !mapping.is_sparse()) {
            if Instant::now() >= self.deadline {
                self.late += unseen;
                break;
            }
            let left = (mapping.addresses.end - address) / page;
            entries.resize(left.min(ENTRIES_PER_READ as u64) as usize, 0);
            process.look_up(address, &mut entries)?;
            // Overwrite each entry with 1 if its page is to be counted, and otherwise with 0.
            for (number, entry) in (address / page..).zip(&mut entries) {
                // If the mapping has no shared pages, a page that is not exclusive is the kernel's zero page.
                let is_own = *entry & EXCLUSIVE != 0;
                let is_data = is_anonymous(*entry) && (is_own || family.is_some());
                unseen = unseen.saturating_sub(u64::from(is_data) * page);
                *entry = u64::from(match (*entry & FRAME, family) {
                    _ if is_own || !is_data => is_data,
                    (0, Some(family)) => self.mark_seen(family, number),
                    (frame, _) => self.mark_seen(0, frame),
                });
            }
            for alike in entries.chunk_by(|one, next| one == next) {
                let bytes = alike.len() as u64 * page;
                if alike[0] == 1 {
                    (self.listing.population).add(&source, address, bytes / PAGE as u64);
                }
                address += bytes;
            }
        }
        Ok(())
    }

    fn mark_seen(&mut self, family: u64, page: u64) -> bool {
        let word = &mut self.seen.entry((family, page / 512)).or_default()[page as usize / 64 % 8];
        let before = *word;
        *word |= 1 << (page % 64);
        *word != before
    }
}
