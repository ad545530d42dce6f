//! The codec, compiled once for any processor and once for x86-64 with BMI and LZCNT, whose shifts
//! and bit scans are quicker. AArch64 has the like in its baseline.
#![allow(unsafe_code)]

use super::{Codebook, Model, Tokens};
use crate::codec::Page;
use crate::codec::object::Part;

macro_rules! dispatched {
    ($(#[$doc:meta])* $name:ident($($argument:ident: $type:ty),*) -> $result:ty) => {
        $(#[$doc])*
        pub fn $name($($argument: $type),*) -> $result {
            #[cfg(target_arch = "x86_64")]
            {
                #[target_feature(enable = "bmi1,bmi2,lzcnt")]
                fn quick($($argument: $type),*) -> $result {
                    super::$name::$name($($argument),*)
                }
                if is_x86_feature_detected!("bmi1") && is_x86_feature_detected!("bmi2") && is_x86_feature_detected!("lzcnt") {
                    // SAFETY: the processor has the instructions.
                    return unsafe { quick($($argument),*) };
                }
            }
            super::$name::$name($($argument),*)
        }
    };
}

dispatched! {
    /// Encodes a page with a `codebook` that has loaded a model. `None` if that is not worth it.
    encode(
        codebook: &Codebook,
        page: &Page,
        tokens: &mut Tokens,
        literals: &mut Page
    ) -> Option<Part>
}

dispatched! {
    /// Returns how many bytes of `tokens` it took, or `None` if they and `literals` make no page.
    decode(model: &Model, tokens: &Tokens, literals: &[u8], page: &mut Page) -> Option<usize>
}
