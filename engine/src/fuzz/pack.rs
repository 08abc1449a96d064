//! A remote full of packs and routes, and a walk along one chain through it.
//!
//! An input is a series of objects: a place in the chain, flags, a 16-bit length, and the bytes.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use zerocopy::IntoBytes;

use super::{record, reseal};
use crate::catalog::Entry;
use crate::codec::Dtype;
use crate::io::backend::{Backend, Fault, Object};
use crate::record::identity::{Id, NamespaceId};
use crate::tier::remote::{Link, PACK_RECORDS, Pack, Remote, Walk, pack_name};

const CHAIN_KEYS: u8 = 12;
const IS_ROUTE: u8 = 1;
const IS_RESEALED: u8 = 2;

struct Objects(BTreeMap<String, Vec<u8>>);

impl Backend for Objects {
    fn read(
        &self,
        name: &str,
        offset: u64,
        into: &mut [u8],
        filled: &mut usize,
        _patience: Duration,
    ) -> Result<u64, Fault> {
        let object = self.0.get(name).ok_or(Fault::Absent)?;
        let rest = object.get(offset as usize..).unwrap_or_default();
        *filled = rest.len().min(into.len());
        into[..*filled].copy_from_slice(&rest[..*filled]);
        Ok(object.len() as u64)
    }

    fn arrived_bytes(&self) -> u64 {
        0
    }

    fn write(&self, _name: &str, _parts: &[Bytes], _replace: bool) -> Result<(), Fault> {
        Ok(())
    }

    fn delete(&self, _names: &[String]) -> Result<(), Fault> {
        Ok(())
    }

    fn list(&self, _folder: &str, _visit: &mut dyn FnMut(Object)) -> Result<(), Fault> {
        Ok(())
    }
}

fn chain() -> Vec<Id> {
    let namespace = NamespaceId::of("model");
    (0..CHAIN_KEYS).map(|key| namespace.id(&[key])).collect()
}

fn object(place: u8, flags: u8, bytes: &[u8]) -> Vec<u8> {
    [&[place, flags], &(bytes.len() as u16).to_le_bytes(), bytes].concat()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let ids = chain();
    let pack = |first: u8, count: u8| {
        let keys = first..first + count;
        let records: Vec<_> =
            keys.clone().map(|key| record::sound(&[key], Dtype::Bytes, b"value")).collect();
        let entry = |(key, record): (u8, &Vec<u8>)| {
            let (id, bytes) = (ids[usize::from(key)], record.len() as u32);
            Entry { id, address: 0, born_ms: 1, bytes, usage: Default::default() }
        };
        let entries: Vec<_> = keys.zip(&records).map(entry).collect();
        object(first, IS_RESEALED, &[Pack::table(&entries), records.concat()].concat())
    };
    let packs_of =
        |count: u8| (0..CHAIN_KEYS).step_by(count.into()).flat_map(move |at| pack(at, count));
    let route = object(3, IS_ROUTE, [ids[6], ids[9]].as_bytes());
    vec![pack(0, CHAIN_KEYS), packs_of(1).collect(), packs_of(3).chain(route).collect()]
}

pub fn check(mut input: &[u8]) -> bool {
    let (ids, mut objects) = (chain(), BTreeMap::new());
    while let Some((&[place, flags, low, high], rest)) = input.split_first_chunk() {
        let length = usize::from(u16::from_le_bytes([low, high])).min(rest.len());
        let mut bytes = rest[..length].to_vec();
        input = &rest[length..];
        if let Ok(table_bytes) = Pack::table_bytes(&bytes)
            && flags & IS_RESEALED != 0
        {
            reseal(&mut bytes[..table_bytes.min(length)]);
        }
        let name = pack_name(ids[usize::from(place % CHAIN_KEYS)]);
        let name = if flags & IS_ROUTE != 0 { name.replace(".pack", ".route") } else { name };
        objects.insert(name, bytes);
    }
    let link = Link::new(Box::new(Objects(objects)), "fuzz".into());
    let remote = Remote { link, known: Default::default() };
    let walk = Walk {
        ids: &ids,
        may_skip: &|_| false,
        is_fresh: &|entry| entry.born_ms > 0,
        trusts_absence: false,
    };
    let (reached, path) = remote.walk(&walk).expect("the remote works");
    assert!(remote.link.requests.get() <= 4 * u64::from(CHAIN_KEYS), "the walk goes in circles");
    for id in &ids[..reached] {
        assert!(path.iter().any(|pack| pack.entries.iter().any(|entry| entry.id == *id)));
    }
    assert!(path.iter().all(|pack| pack.entries.len() <= PACK_RECORDS));
    remote.write_routes(&path, 0).expect("the remote works");
    let sound = path.iter().filter_map(|pack| remote.verify(pack.first()).expect("it works"));
    sound.count() == path.len() && reached == ids.len()
}
