//! zstd in memory that we provide, so that it never allocates. Frames carry no magic number,
//! size or checksum: the object's header has those.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::io;
use std::ptr;
use std::sync::Arc;

use zstd_sys::ZSTD_cParameter as Parameter;
use zstd_sys::ZSTD_dictContentType_e::ZSTD_dct_fullDict;
use zstd_sys::ZSTD_dictLoadMethod_e::ZSTD_dlm_byRef;
use zstd_sys::ZSTD_strategy::{ZSTD_dfast, ZSTD_fast, ZSTD_lazy2};
use zstd_sys::*;

use super::CLUSTER;
use super::PAGE;
use crate::sys::memory::Buffer;

pub const DICTIONARY_BYTES: usize = 112 << 10;
/// Higher levels need far more memory, and gain nothing on one page.
pub const MAX_LEVEL: u8 = 19;
const MAGICLESS: i32 = 1;

/// How hard to look for matches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effort {
    /// For a write.
    Fast,
    /// For maintenance, while writers wait.
    Quick,
    /// For maintenance on idle pages.
    Thorough,
}

impl Effort {
    fn parameters(self) -> ZSTD_compressionParameters {
        let (strategy, hash, chain, search, shortest, target) = match self {
            Self::Fast => (ZSTD_fast, 15, 12, 1, 5, 0),
            Self::Quick => (ZSTD_dfast, 15, 14, 1, 4, 0),
            Self::Thorough => (ZSTD_lazy2, 16, 15, 4, 4, 8),
        };
        ZSTD_compressionParameters {
            windowLog: 18,
            chainLog: chain,
            hashLog: hash,
            searchLog: search,
            minMatch: shortest,
            targetLength: target,
            strategy,
        }
    }

    /// The like effort without a dictionary.
    pub fn level(self) -> u8 {
        match self {
            Self::Fast => 1,
            Self::Quick => 3,
            Self::Thorough => 7,
        }
    }
}

fn succeeded(code: usize) -> Option<usize> {
    // SAFETY: a pure function.
    (unsafe { ZSTD_isError(code) } == 0).then_some(code)
}

/// A dictionary's bytes. zstd points into them, so whatever is prepared from them keeps a share.
pub type Content = Arc<dyn AsRef<[u8]> + Send + Sync>;

/// A zstd object inside memory of its own; null until made. Both change only through `&mut`.
struct Workspace<T> {
    memory: Buffer,
    object: *mut T,
    content: Option<Content>,
}

// SAFETY: zstd's objects belong to no thread.
unsafe impl<T> Send for Workspace<T> {}
// SAFETY: only prepared dictionaries are used through a shared reference, and zstd only reads those.
unsafe impl<T> Sync for Workspace<T> {}

impl<T> Workspace<T> {
    fn new(bytes: usize) -> io::Result<Self> {
        Ok(Self {
            memory: Buffer::new(bytes)?,
            object: ptr::null_mut(),
            content: None,
        })
    }

    fn room(&mut self) -> (*mut c_void, usize) {
        (self.memory.as_mut_ptr().cast(), self.memory.len())
    }

    fn release(&mut self) {
        (self.object, self.content) = (ptr::null_mut(), None);
        self.memory.release();
    }

    /// Has `make` build the object in the room, from the bytes of `content`. False if it fails.
    fn load(
        &mut self,
        content: Content,
        make: impl FnOnce((*mut c_void, usize), &[u8]) -> *const T,
    ) -> bool {
        self.object = make(self.room(), (*content).as_ref()).cast_mut();
        self.content = (!self.object.is_null()).then_some(content);
        self.content.is_some()
    }
}

/// A dictionary prepared for compressing.
pub struct CDict(Workspace<ZSTD_CDict>);

impl CDict {
    /// With room for efforts up to `most`.
    pub fn new(most: Effort) -> io::Result<Self> {
        Workspace::new(Self::bytes(most)).map(Self)
    }

    pub fn bytes(most: Effort) -> usize {
        // SAFETY: a pure function.
        unsafe {
            ZSTD_estimateCDictSize_advanced(DICTIONARY_BYTES, most.parameters(), ZSTD_dlm_byRef)
        }
    }

    /// False if `content` is not a dictionary.
    pub fn load(&mut self, content: Content, effort: Effort) -> bool {
        self.0.load(content, |(room, bytes), content| {
            let (start, length) = (content.as_ptr().cast(), content.len());
            // SAFETY: the workspace keeps both ranges valid and unchanged while the object lives.
            unsafe {
                ZSTD_initStaticCDict(
                    room,
                    bytes,
                    start,
                    length,
                    ZSTD_dlm_byRef,
                    ZSTD_dct_fullDict,
                    effort.parameters(),
                )
            }
        })
    }

    pub fn release(&mut self) {
        self.0.release();
    }
}

/// A dictionary prepared for decompressing.
pub struct DDict(Workspace<ZSTD_DDict>);

impl DDict {
    pub fn new() -> io::Result<Self> {
        Workspace::new(Self::bytes()).map(Self)
    }

    pub fn bytes() -> usize {
        // SAFETY: a pure function.
        unsafe { ZSTD_estimateDDictSize(DICTIONARY_BYTES, ZSTD_dlm_byRef) }
    }

    /// False if `content` is not a dictionary.
    pub fn load(&mut self, content: Content) -> bool {
        self.0.load(content, |(room, bytes), content| {
            let (start, length) = (content.as_ptr().cast(), content.len());
            // SAFETY: the workspace keeps both ranges valid and unchanged while the object lives.
            unsafe {
                ZSTD_initStaticDDict(
                    room,
                    bytes,
                    start,
                    length,
                    ZSTD_dlm_byRef,
                    ZSTD_dct_fullDict,
                )
            }
        })
    }

    pub fn release(&mut self) {
        self.0.release();
    }
}

/// What to compress with.
#[derive(Clone, Copy)]
pub enum Parameters<'a> {
    Level(u8),
    /// With the number that objects know it by.
    Dictionary(u8, &'a CDict),
}

/// What a compressor has room for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Input {
    /// One page, at any level.
    Page,
    /// A cluster, with any effort.
    Cluster,
}

pub struct Compressor(Workspace<ZSTD_CCtx>);

impl Compressor {
    pub fn new(input: Input) -> io::Result<Self> {
        Workspace::new(Self::bytes(input)).map(Self)
    }

    pub fn bytes(input: Input) -> usize {
        // SAFETY: a pure function.
        let need = |parameters| unsafe { ZSTD_estimateCCtxSize_usingCParams(parameters) };
        if input == Input::Page {
            return (1..=MAX_LEVEL)
                .map(|level| need(level_parameters(level, PAGE)))
                .fold(0, usize::max);
        }
        let mut thorough = Effort::Thorough.parameters();
        // The buffers follow the input, while the tables are copies of the dictionary's.
        thorough.windowLog = (CLUSTER * PAGE).ilog2();
        let mut plain = level_parameters(Effort::Thorough.level(), CLUSTER * PAGE);
        plain.hashLog = plain.hashLog.max(thorough.hashLog);
        need(thorough).max(need(plain))
    }

    /// The compressed length, or `None` if it does not fit.
    pub fn compress(
        &mut self,
        input: &[u8],
        out: &mut [u8],
        parameters: Parameters,
    ) -> Option<usize> {
        let (level, cdict) = match parameters {
            Parameters::Level(level) => (level, ptr::null_mut()),
            Parameters::Dictionary(_, cdict) => (0, cdict.0.object),
        };
        let context = self.context();
        // SAFETY: the context and slices are valid, and the dictionary is borrowed for the call.
        // The context's pointer to an earlier one is replaced before anything reads it.
        succeeded(unsafe {
            ZSTD_CCtx_reset(context, ZSTD_ResetDirective::ZSTD_reset_session_only);
            ZSTD_CCtx_setParameter(context, Parameter::ZSTD_c_compressionLevel, level.into());
            ZSTD_CCtx_refCDict(context, cdict);
            ZSTD_compress2(
                context,
                out.as_mut_ptr().cast(),
                out.len(),
                input.as_ptr().cast(),
                input.len(),
            )
        })
    }

    pub fn release(&mut self) {
        self.0.release();
    }

    fn context(&mut self) -> *mut ZSTD_CCtx {
        if self.0.object.is_null() {
            let (room, bytes) = self.0.room();
            // SAFETY: the room is ours, aligned, and as large as zstd asked for.
            unsafe {
                let context = ZSTD_initStaticCCtx(room, bytes);
                assert!(!context.is_null());
                ZSTD_CCtx_setParameter(context, Parameter::ZSTD_c_experimentalParam2, MAGICLESS);
                ZSTD_CCtx_setParameter(context, Parameter::ZSTD_c_contentSizeFlag, 0);
                ZSTD_CCtx_setParameter(context, Parameter::ZSTD_c_dictIDFlag, 0);
                self.0.object = context;
            }
        }
        self.0.object
    }
}

fn level_parameters(level: u8, input: usize) -> ZSTD_compressionParameters {
    // SAFETY: a pure function.
    unsafe { ZSTD_getCParams(level.into(), input as u64, 0) }
}

pub struct Decompressor(Workspace<ZSTD_DCtx>);

impl Decompressor {
    pub fn new() -> io::Result<Self> {
        Workspace::new(Self::bytes()).map(Self)
    }

    pub fn bytes() -> usize {
        // SAFETY: a pure function.
        unsafe { ZSTD_estimateDCtxSize() }
    }

    /// The decompressed length, or `None` for bad input.
    pub fn decompress(
        &mut self,
        input: &[u8],
        out: &mut [u8],
        ddict: Option<&DDict>,
    ) -> Option<usize> {
        if self.0.object.is_null() {
            let (room, bytes) = self.0.room();
            // SAFETY: the room is ours, aligned, and as large as zstd asked for.
            unsafe {
                self.0.object = ZSTD_initStaticDCtx(room, bytes);
                assert!(!self.0.object.is_null());
                ZSTD_DCtx_setParameter(
                    self.0.object,
                    ZSTD_dParameter::ZSTD_d_experimentalParam1,
                    MAGICLESS,
                );
            }
        }
        let ddict = ddict.map_or(ptr::null_mut(), |ddict| ddict.0.object);
        // SAFETY: the context and slices are valid, and zstd is safe against any input.
        succeeded(unsafe {
            ZSTD_decompress_usingDDict(
                self.0.object,
                out.as_mut_ptr().cast(),
                out.len(),
                input.as_ptr().cast(),
                input.len(),
                ddict,
            )
        })
    }

    pub fn release(&mut self) {
        self.0.release();
    }
}

/// Trains a dictionary on whole pages. Unlike the rest of this module, it allocates.
pub fn train(pages: &[u8]) -> Option<Vec<u8>> {
    let sizes = vec![PAGE; pages.len() / PAGE];
    let mut dictionary = vec![0_u8; DICTIONARY_BYTES];
    // SAFETY: the parameters are plain numbers, for which zero means the default.
    let mut parameters: ZDICT_fastCover_params_t = unsafe { std::mem::zeroed() };
    (parameters.k, parameters.d, parameters.f, parameters.accel) = (200, 6, 17, 2);
    // SAFETY: the sizes add up to no more than `pages`, and the lengths are the buffers' own.
    let length = succeeded(unsafe {
        ZDICT_trainFromBuffer_fastCover(
            dictionary.as_mut_ptr().cast(),
            dictionary.len(),
            pages.as_ptr().cast(),
            sizes.as_ptr(),
            sizes.len() as u32,
            parameters,
        )
    })?;
    dictionary.truncate(length);
    Some(dictionary)
}

/// What `pages` come to, one by one, as writes with this dictionary (or none). It allocates.
pub fn total_size(pages: &[u8], dictionary: &[u8]) -> usize {
    let mut out = [0_u8; 2 * PAGE];
    // SAFETY: the lengths are the buffers' own, and what is made is checked and then freed.
    unsafe {
        let context = ZSTD_createCCtx();
        let cdict = ZSTD_createCDict_advanced(
            dictionary.as_ptr().cast(),
            dictionary.len(),
            ZSTD_dlm_byRef,
            ZSTD_dictContentType_e::ZSTD_dct_auto,
            Effort::Fast.parameters(),
            std::mem::zeroed(),
        );
        let size = |page: &[u8]| {
            if context.is_null() {
                return PAGE;
            }
            let (out, room) = (out.as_mut_ptr().cast(), out.len());
            let code = ZSTD_compress_usingCDict(
                context,
                out,
                room,
                page.as_ptr().cast(),
                page.len(),
                cdict,
            );
            succeeded(code).unwrap_or(PAGE)
        };
        let total = pages.chunks(PAGE).map(size).sum();
        ZSTD_freeCDict(cdict);
        ZSTD_freeCCtx(context);
        total
    }
}
