//! Opening a namespace.

use std::ffi::c_char;

use rewarm::Description;

use crate::handle::{self, Handle};
use crate::pointer::{array, optional_text, text};
use crate::status::{Result, Status, guard};
use crate::store::{Pair, Store};

/// One model's blocks.
pub struct Namespace(pub rewarm::Namespace);

impl Handle for Namespace {
    const KIND: &str = "namespace";
}

/// Opens the keys called `name`, which must tell apart all that changes a block's bytes: the
/// weights, the layout and the rank. `dtype`, such as "bfloat16", steers the codec; with NULL,
/// blocks are not compressed. `rewarm ls` shows the pairs in `info`.
///
/// Ownership: free `*kv` with rewarm_namespace_free. Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rewarm_namespace_open(
    store: *const Store,
    name: *const c_char,
    dtype: *const c_char,
    info: *const Pair,
    info_count: usize,
    kv: *mut *mut Namespace,
) -> Status {
    // SAFETY: the contract.
    guard(|| unsafe {
        handle::make(kv, || {
            let Store(store) = Store::at(store)?;
            let owned = |string| text(string, "a string in info").map(str::to_owned);
            let fact = |pair: &Pair| Ok((owned(pair.name)?, owned(pair.value)?));
            let description = Description {
                name: text(name, "name")?.into(),
                info: array(info, info_count, "info")?.iter().map(fact).collect::<Result<_>>()?,
            };
            let dtype = optional_text(dtype, "dtype")?.map(str::parse).transpose()?;
            Ok(Namespace(store.described_namespace(&description, dtype.unwrap_or_default())?))
        })
    })
}

/// Frees a handle, or does nothing with NULL. The blocks stay.
///
/// Ownership: takes `kv`. Threads: any, once no other call is using `kv`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rewarm_namespace_free(kv: *mut Namespace) {
    // SAFETY: the contract.
    unsafe { Namespace::free(kv) }
}
