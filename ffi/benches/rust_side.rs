//! The calls that `benches/sweep` times through the crate, as a library that it loads. `c_side.c`
//! has the same functions. Each returns null, or why it failed.
#![allow(unsafe_code)]

use std::error::Error;
use std::ffi::{CStr, CString, c_char};
use std::ops::Range;

use rewarm::weights::{Model, Plan, Purpose, Source};
use rewarm::{Blocks, Namespace, Settings, Span, Store};

struct Side {
    store: Store,
    kv: Namespace,
}

/// `Work` in `benches/sweep/work.py`, which keeps its keys and its memory alive.
#[repr(C)]
struct Work {
    keys: *const [u8; 32],
    memory: usize,
    count: usize,
    batch: usize,
    block_bytes: usize,
    fragments: usize,
}

impl Work {
    /// The blocks of each call, and their keys.
    fn calls(&self) -> impl Iterator<Item = (Range<usize>, &[[u8; 32]])> {
        // SAFETY: there is a key for each block.
        let keys = unsafe { std::slice::from_raw_parts(self.keys, self.count) };
        let firsts = (0..).step_by(self.batch);
        firsts.zip(keys.chunks(self.batch)).map(|(first, keys)| (first..first + keys.len(), keys))
    }

    fn blocks(&self, range: Range<usize>) -> Blocks {
        let (mut blocks, bytes) = (Blocks::new(), self.block_bytes / self.fragments);
        for block in range {
            let address = |layer| self.memory + (layer * self.count + block) * bytes;
            blocks.push((0..self.fragments).map(|layer| Span { address: address(layer), bytes }));
        }
        blocks
    }
}

/// A string that the caller has ended with a NUL.
#[repr(transparent)]
struct Text(*const c_char);

impl Text {
    fn read(&self) -> Result<&str, std::str::Utf8Error> {
        // SAFETY: only the caller makes one, and it outlives the call.
        unsafe { CStr::from_ptr(self.0) }.to_str()
    }
}

/// A failure ends the benchmark, so its message is never freed.
fn attempt(work: impl FnOnce() -> Result<(), Box<dyn Error>>) -> *const c_char {
    let message = |cause: Box<dyn Error>| CString::new(cause.to_string()).unwrap_or_default();
    work().err().map_or(std::ptr::null(), |cause| message(cause).into_raw())
}

#[unsafe(no_mangle)]
extern "C" fn side_open(
    dir: Text,
    dram: Text,
    disk: Text,
    dtype: Text,
    opened: &mut Option<Box<Side>>,
) -> *const c_char {
    attempt(|| {
        let mut settings = Settings::default();
        for (name, value) in [("dir", dir), ("dram", dram), ("disk", disk)] {
            settings.set(name, value.read()?)?;
        }
        let store = Store::open(&settings)?;
        let kv = store.namespace("bench", dtype.read()?.parse()?)?;
        *opened = Some(Box::new(Side { store, kv }));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn side_flush(side: &Side) -> *const c_char {
    attempt(|| Ok(side.store.flush()?))
}

#[unsafe(no_mangle)]
extern "C" fn side_close(side: Box<Side>) -> *const c_char {
    attempt(|| Ok(side.store.close()?))
}

#[unsafe(no_mangle)]
extern "C" fn side_transfer(side: &Side, work: &Work, is_put: bool) -> *const c_char {
    let begin = if is_put { Namespace::begin_put } else { Namespace::begin_get };
    attempt(|| {
        work.calls().try_for_each(|(range, keys)| {
            // SAFETY: the memory outlives the transfer.
            let results =
                unsafe { begin(&side.kv, &[], keys, work.blocks(range), true) }?.wait()?;
            if results.contains(&false) { Err("a block missed, or was declined")? } else { Ok(()) }
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn side_prefix(side: &Side, work: &Work) -> *const c_char {
    attempt(|| {
        work.calls().try_for_each(|(_, keys)| {
            if side.kv.prefix(keys)? == keys.len() { Ok(()) } else { Err("a key is absent")? }
        })
    })
}

/// Loads a model's tensors one after another into `out`, which has room for them.
#[unsafe(no_mangle)]
unsafe extern "C" fn side_load(side: &Side, location: Text, out: *mut u8) -> *const c_char {
    attempt(|| {
        let location = location.read()?.into();
        let source = Source { location, revision: None, prefers_consolidated: false };
        let model = Model::open(&side.store, &source, Purpose::Load)?;
        // SAFETY: the caller vouches for the room.
        let mut rest = unsafe { std::slice::from_raw_parts_mut(out, model.size_bytes() as usize) };
        let sizes = model.tensors().iter().map(|tensor| tensor.size_bytes());
        let mut out: Vec<_> = sizes.filter_map(|bytes| rest.split_off_mut(..bytes)).collect();
        let plan = Plan { tensors: (0..out.len()).collect(), ..Plan::default() };
        Ok(model.read(plan, &mut out).map(drop)?)
    })
}
