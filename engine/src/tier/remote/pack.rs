//! Packs: a run of one chain's records behind a table of their ids. Routes: hints to later packs.

use xxhash_rust::xxh3::xxh3_64;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::catalog::Entry;
use crate::codec::{Damaged, FRAME_ALIGN};
use crate::policy::Usage;
use crate::record::MAX_VALUE_BYTES;
use crate::record::identity::{Id, Tag};

/// A pack ends at whichever of these comes first.
pub const PACK_BYTES: usize = 32 << 20;
pub const PACK_RECORDS: usize = 4096;
const MAGIC: [u8; 4] = *b"rwpk";
const MAX_RECORD_BYTES: usize = MAX_VALUE_BYTES + (1 << 20);

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    check: U64,
    magic: [u8; 4],
    count: U32,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Row {
    id: Id,
    born_ms: U64,
    bytes: U32,
}

/// What a pack holds. Each entry's address is its offset in the object.
#[derive(Debug)]
pub struct Pack {
    pub entries: Vec<Entry>,
    /// Tells this pack from another that later takes its name.
    pub check: u64,
}

fn table_bytes(count: usize) -> usize {
    (size_of::<Header>() + count * size_of::<Row>()).next_multiple_of(FRAME_ALIGN)
}

pub fn folder(tag: Tag) -> String {
    format!("{tag:08x}")
}

pub fn pack_name(first: Id) -> String {
    format!("{}/{first}.pack", folder(first.tag()))
}

pub fn route_name(first: Id) -> String {
    format!("{}/{first}.route", folder(first.tag()))
}

pub fn description_name(tag: Tag) -> String {
    format!("{}/namespace.json", folder(tag))
}

/// The tag of an object that is ours, and its first id if it is a pack.
pub fn recognise(name: &str) -> Option<(Tag, Option<Id>)> {
    let (folder, file) = name.split_once('/')?;
    let tag = Tag::from_str_radix(folder, 16).ok()?;
    match file.split_once('.').and_then(|(id, _)| Id::from_hex(id)) {
        Some(first) if name == pack_name(first) => Some((tag, Some(first))),
        Some(first) => (name == route_name(first)).then_some((tag, None)),
        None => (name == description_name(tag)).then_some((tag, None)),
    }
}

impl Pack {
    /// The table that goes before the records of `entries`.
    pub fn table(entries: &[Entry]) -> Vec<u8> {
        let header =
            Header { check: U64::ZERO, magic: MAGIC, count: (entries.len() as u32).into() };
        let mut table = header.as_bytes().to_vec();
        for entry in entries {
            let row =
                Row { id: entry.id, born_ms: entry.born_ms.into(), bytes: entry.bytes.into() };
            table.extend_from_slice(row.as_bytes());
        }
        table.resize(table_bytes(entries.len()), 0);
        let check = xxh3_64(&table[8..]);
        table[..8].copy_from_slice(&check.to_le_bytes());
        table
    }

    /// How long the table is of a pack that starts with `start`.
    pub fn table_bytes(start: &[u8]) -> Result<usize, Damaged> {
        let (header, _) = Header::read_from_prefix(start).or(Err(Damaged))?;
        let count = header.count.get() as usize;
        let plausible = header.magic == MAGIC && (1..=PACK_RECORDS).contains(&count);
        if plausible { Ok(table_bytes(count)) } else { Err(Damaged) }
    }

    pub fn parse(start: &[u8]) -> Result<Self, Damaged> {
        let table = start.get(..Self::table_bytes(start)?).ok_or(Damaged)?;
        let (header, rest) = Header::read_from_prefix(table).or(Err(Damaged))?;
        let (rows, _) = <[Row]>::ref_from_prefix_with_elems(rest, header.count.get() as usize)
            .or(Err(Damaged))?;
        let is_plausible = |row: &Row| {
            let bytes = row.bytes.get() as usize;
            (FRAME_ALIGN..=MAX_RECORD_BYTES).contains(&bytes) && bytes.is_multiple_of(FRAME_ALIGN)
        };
        if header.check != xxh3_64(&table[8..]) || !rows.iter().all(is_plausible) {
            return Err(Damaged);
        }
        let mut end = table.len() as u64;
        let entry = |row: &Row| {
            let (address, bytes) = (end, row.bytes.get());
            end += u64::from(bytes);
            Entry {
                id: row.id,
                address,
                born_ms: row.born_ms.get(),
                bytes,
                usage: Usage::default(),
            }
        };
        Ok(Self { entries: rows.iter().map(entry).collect(), check: header.check.get() })
    }

    pub fn first(&self) -> Id {
        self.entries[0].id
    }

    /// The size of the whole object.
    pub fn bytes(&self) -> u64 {
        self.entries[self.entries.len() - 1].range().end
    }
}
