//! The small files of a store. An input is a byte that picks one, then its contents.

use zerocopy::IntoBytes;

use crate::record::identity::{Id, NamespaceId};
use crate::store::Description;
use crate::store::engine::descriptions;
use crate::store::upload::spool;
use crate::tier::memory::pool::{MAX_POOL_BYTES, Ticket};
use crate::tier::remote::pack;
use crate::weights::fuzz as weights;

pub fn seeds() -> Vec<Vec<u8>> {
    let namespace = NamespaceId::of("model");
    let id = namespace.id(b"key");
    let info = [("source".into(), "owner/mod\u{e8}le".into())].into();
    let description = Description { name: "model".into(), info };
    let seeds = [
        (0, serde_json::to_vec_pretty(&description).expect("strings are valid JSON")),
        (1, br#"{"id":32770,"secret":9182736450918273645,"budget_bytes":1073741824}"#.into()),
        (2, [id, id, Id::default(), id, Id::default()].as_bytes().into()),
        (3, pack::pack_name(id).into()),
        (3, pack::route_name(id).into()),
        (3, pack::description_name(id.tag()).into()),
        (4, weights::sound_notes()),
        (5, weights::sound_memo()),
    ];
    seeds.into_iter().map(|(kind, bytes)| [vec![kind], bytes].concat()).collect()
}

pub fn check(input: &[u8]) -> bool {
    let Some((kind, bytes)) = input.split_first() else { return false };
    match kind {
        0 => {
            let tag = NamespaceId::of("model").tag();
            let parsed = descriptions::parse(bytes, tag);
            parsed.inspect(|found| assert_eq!(NamespaceId::of(&found.name).tag(), tag)).is_some()
        }
        1 => Ticket::parse(bytes)
            .inspect(|(_, segment_bytes)| assert!((*segment_bytes as u64) < 2 * MAX_POOL_BYTES))
            .is_some(),
        2 => {
            let chains = spool::chains(bytes);
            assert!(chains.iter().all(|ids| !ids.is_empty() && !ids.contains(&Id::default())));
            !chains.is_empty()
        }
        3 => str::from_utf8(bytes).is_ok_and(is_our_object),
        4 => weights::check_notes(bytes),
        5 => weights::check_memo(bytes),
        _ => false,
    }
}

/// `gc` deletes what is recognised, so that must be only a name that we would write.
fn is_our_object(name: &str) -> bool {
    let Some((tag, first)) = pack::recognise(name) else { return false };
    assert!(name.starts_with(&pack::folder(tag)));
    assert!(first.is_none_or(|first| name == pack::pack_name(first)));
    assert!([".pack", ".route", "/namespace.json"].iter().any(|end| name.ends_with(end)));
    true
}
