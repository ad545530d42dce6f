//! Parses BTF, the running kernel's description of its own types, as far as the swap probe needs it.

use std::io;

const TYPEDEF: u32 = 8;
const STRUCT: u32 = 4;
const FUNCTION: u32 = 12;

pub struct Btf {
    bytes: Vec<u8>,
    strings: usize,
    /// The byte offset of each type's description. Index 0 is the type with id 1.
    types: Vec<usize>,
}

impl Btf {
    pub fn of_kernel() -> io::Result<Self> {
        Self::parse(std::fs::read("/sys/kernel/btf/vmlinux")?)
            .ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, "unknown BTF format"))
    }

    fn parse(bytes: Vec<u8>) -> Option<Self> {
        let mut btf = Self {
            bytes,
            strings: 0,
            types: Vec::new(),
        };
        (btf.bytes.get(..2)? == 0xeb9f_u16.to_ne_bytes()).then_some(())?;
        let header = btf.word(4)? as usize;
        let mut at = header + btf.word(8)? as usize;
        let end = at + btf.word(12)? as usize;
        btf.strings = header + btf.word(16)? as usize;
        while at < end {
            btf.types.push(at);
            let (kind, count) = btf.info(at)?;
            at += 12
                + match kind {
                    1 | 14 | 17 => 4,
                    3 => 12,
                    4 | 5 | 15 | 19 => 12 * count,
                    6 | 13 => 8 * count,
                    2 | 7..=12 | 16 | 18 => 0,
                    _ => return None,
                };
        }
        Some(btf)
    }

    /// The type names of a function's parameters. `None` if the kernel has no such function.
    pub fn parameters(&self, function: &str) -> Option<Vec<&str>> {
        let prototype = self.by_id(self.word(self.find(FUNCTION, function)? + 8)?)?;
        let type_name = |number| self.name(self.by_id(self.word(prototype + 16 + 8 * number)?)?);
        (0..self.info(prototype)?.1).map(type_name).collect()
    }

    /// The offset in bytes of a structure's member, which may be inside an anonymous struct or union.
    pub fn offset_of(&self, structure: &str, member: &str) -> Option<u32> {
        self.offset_in(self.find(STRUCT, structure)?, member)
    }

    /// A structure's size in bytes.
    pub fn size_of(&self, structure: &str) -> Option<u32> {
        self.word(self.find(STRUCT, structure)? + 8)
    }

    fn offset_in(&self, structure: usize, wanted: &str) -> Option<u32> {
        let (kind, count) = self.info(structure)?;
        if (TYPEDEF..FUNCTION).contains(&kind) {
            return self.offset_in(self.by_id(self.word(structure + 8)?)?, wanted);
        }
        (0..count)
            .filter(|_| matches!(kind, 4 | 5))
            .find_map(|number| {
                let member = structure + 12 + 12 * number;
                let offset = (self.word(member + 8)? & 0xff_ffff) / 8;
                match self.name(member)? {
                    "" => {
                        Some(offset + self.offset_in(self.by_id(self.word(member + 4)?)?, wanted)?)
                    }
                    name => (name == wanted).then_some(offset),
                }
            })
    }

    fn find(&self, kind: u32, name: &str) -> Option<usize> {
        let is_it = |&at: &usize| {
            self.info(at).is_some_and(|info| info.0 == kind) && self.name(at) == Some(name)
        };
        self.types.iter().copied().find(is_it)
    }

    fn by_id(&self, id: u32) -> Option<usize> {
        self.types.get((id as usize).checked_sub(1)?).copied()
    }

    /// A type's kind, and how many members or parameters it has.
    fn info(&self, at: usize) -> Option<(u32, usize)> {
        self.word(at + 4)
            .map(|info| (info >> 24 & 0x1f, info as usize & 0xffff))
    }

    fn name(&self, at: usize) -> Option<&str> {
        let text = self.bytes.get(self.strings + self.word(at)? as usize..)?;
        std::ffi::CStr::from_bytes_until_nul(text)
            .ok()?
            .to_str()
            .ok()
    }

    fn word(&self, at: usize) -> Option<u32> {
        self.bytes
            .get(at..)?
            .first_chunk()
            .map(|&bytes| u32::from_ne_bytes(bytes))
    }
}
