//! Builds the replies to the client's options in the handshake. No I/O happens here.

use super::negotiated::{HandshakePhase, Negotiated};
use super::request::{ALLOCATION_CONTEXT, MAX_PAYLOAD, PAGE, TRANSMISSION_FLAGS};

const REPLY_MAGIC: u64 = 0x0003_e889_0455_65a9;

const OPT_EXPORT_NAME: u32 = 1;
const OPT_ABORT: u32 = 2;
const OPT_LIST: u32 = 3;
const OPT_INFO: u32 = 6;
const OPT_GO: u32 = 7;
const OPT_STRUCTURED_REPLY: u32 = 8;
const OPT_LIST_META_CONTEXT: u32 = 9;
const OPT_SET_META_CONTEXT: u32 = 10;

const REP_ACK: u32 = 1;
const REP_SERVER: u32 = 2;
const REP_INFO: u32 = 3;
const REP_META_CONTEXT: u32 = 4;

const INFO_EXPORT: u16 = 0;
const INFO_NAME: u16 = 1;
const INFO_BLOCK_SIZE: u16 = 3;

const ALLOCATION: &[u8] = b"base:allocation";

/// An error reply's type and message.
type OptionError = (u32, &'static str);

const UNSUPPORTED: OptionError = (1 << 31 | 1, "this option is not supported");
const MALFORMED: OptionError = (1 << 31 | 3, "the option's data is malformed");
const TOO_EARLY: OptionError = (1 << 31 | 3, "ask for structured replies first");
const UNKNOWN: OptionError = (1 << 31 | 6, "no such export; leave the name empty");
const TOO_BIG: OptionError = (1 << 31 | 9, "the option is too long");

/// The name and the size in bytes of the server's only export.
pub(super) struct ExportInfo {
    pub name: String,
    pub size: u64,
}

/// What to send for one option.
pub(super) struct Answer {
    option: u32,
    pub bytes: Vec<u8>,
    pub hang_up: bool,
}

impl Answer {
    /// Answers `option`, and records in `negotiated` what was agreed. `data` is `None` if the option's data
    /// was too long to read.
    pub fn new(
        export_info: &ExportInfo,
        negotiated: &mut Negotiated,
        option: u32,
        data: Option<&[u8]>,
    ) -> Self {
        let mut answer = Self {
            option,
            bytes: Vec::new(),
            hang_up: data.is_none() || option == OPT_ABORT,
        };
        if option == OPT_EXPORT_NAME {
            answer.export_name(export_info, negotiated, data);
            return answer;
        }
        let outcome = data.ok_or(TOO_BIG);
        match outcome.and_then(|data| answer.consider(export_info, negotiated, OptionFields(data)))
        {
            Ok(()) => answer.reply(REP_ACK, &[]),
            Err((kind, message)) => answer.reply(kind, &[message.as_bytes()]),
        }
        answer
    }

    /// Answers `NBD_OPT_EXPORT_NAME`. Its reply has a special format with no error code, so the only way to
    /// refuse is to disconnect.
    fn export_name(
        &mut self,
        export_info: &ExportInfo,
        negotiated: &mut Negotiated,
        name: Option<&[u8]>,
    ) {
        if name.is_none_or(|name| export_info.check(name).is_err()) {
            self.hang_up = true;
            return;
        }
        self.bytes = export_info.size_and_flags();
        if !negotiated.no_zeroes {
            self.bytes.extend([0; 124]);
        }
        negotiated.phase = HandshakePhase::Requests;
    }

    fn consider(
        &mut self,
        export_info: &ExportInfo,
        negotiated: &mut Negotiated,
        data: OptionFields,
    ) -> Result<(), OptionError> {
        match self.option {
            OPT_ABORT => {}
            OPT_LIST => {
                data.end()?;
                let length = (export_info.name.len() as u32).to_be_bytes();
                self.reply(REP_SERVER, &[&length, export_info.name.as_bytes()]);
            }
            OPT_INFO => self.describe(export_info, data)?,
            OPT_GO => {
                self.describe(export_info, data)?;
                negotiated.phase = HandshakePhase::Requests;
            }
            OPT_STRUCTURED_REPLY => {
                data.end()?;
                negotiated.structured = true;
            }
            OPT_LIST_META_CONTEXT => drop(self.contexts(export_info, data)?),
            OPT_SET_META_CONTEXT if !negotiated.structured => return Err(TOO_EARLY),
            OPT_SET_META_CONTEXT => {
                // Even a failed attempt clears the previous selection.
                negotiated.allocation = false;
                negotiated.allocation = self.contexts(export_info, data)?;
            }
            _ => return Err(UNSUPPORTED),
        }
        Ok(())
    }

    fn describe(
        &mut self,
        export_info: &ExportInfo,
        mut data: OptionFields,
    ) -> Result<(), OptionError> {
        let name = data.string()?;
        let count = u16::from_be_bytes(data.array()?);
        let (wanted, _) = data.bytes(2 * usize::from(count))?.as_chunks();
        data.end()?;
        export_info.check(name)?;
        let mut inform = |kind: u16, facts: &[u8]| {
            self.reply(REP_INFO, &[&kind.to_be_bytes(), facts]);
        };
        inform(INFO_EXPORT, &export_info.size_and_flags());
        if wanted.contains(&INFO_NAME.to_be_bytes()) {
            inform(INFO_NAME, export_info.name.as_bytes());
        }
        let sizes = [1, PAGE as u32, MAX_PAYLOAD].map(u32::to_be_bytes);
        inform(INFO_BLOCK_SIZE, sizes.as_flattened());
        Ok(())
    }

    /// Replies with our only metadata context, `base:allocation`, if a query matches it. True if one did.
    fn contexts(
        &mut self,
        export_info: &ExportInfo,
        mut data: OptionFields,
    ) -> Result<bool, OptionError> {
        let listing = self.option == OPT_LIST_META_CONTEXT;
        let name = data.string()?;
        let count = u32::from_be_bytes(data.array()?);
        let mut matched = listing && count == 0;
        for _ in 0..count {
            let query = data.string()?;
            matched |= query == ALLOCATION || listing && query == b"base:";
        }
        data.end()?;
        export_info.check(name)?;
        if matched {
            let id = if listing { 0 } else { ALLOCATION_CONTEXT };
            self.reply(REP_META_CONTEXT, &[&id.to_be_bytes(), ALLOCATION]);
        }
        Ok(matched)
    }

    fn reply(&mut self, kind: u32, parts: &[&[u8]]) {
        let data = parts.concat();
        self.bytes.extend(REPLY_MAGIC.to_be_bytes());
        for word in [self.option, kind, data.len() as u32] {
            self.bytes.extend(word.to_be_bytes());
        }
        self.bytes.extend(data);
    }
}

impl ExportInfo {
    fn check(&self, name: &[u8]) -> Result<(), OptionError> {
        let known = name.is_empty() || name == self.name.as_bytes();
        known.then_some(()).ok_or(UNKNOWN)
    }

    fn size_and_flags(&self) -> Vec<u8> {
        [
            &self.size.to_be_bytes()[..],
            &TRANSMISSION_FLAGS.to_be_bytes(),
        ]
        .concat()
    }
}

/// The unread part of an option's data.
struct OptionFields<'a>(&'a [u8]);

impl<'a> OptionFields<'a> {
    fn bytes(&mut self, count: usize) -> Result<&'a [u8], OptionError> {
        self.0.split_off(..count).ok_or(MALFORMED)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], OptionError> {
        self.bytes(N)?.try_into().or(Err(MALFORMED))
    }

    fn string(&mut self) -> Result<&'a [u8], OptionError> {
        let length = u32::from_be_bytes(self.array()?);
        self.bytes(length as usize)
    }

    fn end(self) -> Result<(), OptionError> {
        self.0.is_empty().then_some(()).ok_or(MALFORMED)
    }
}
