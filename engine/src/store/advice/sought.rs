//! A prompt's blocks: where they are, and moving them nearer.

use std::ops::Range;
use std::sync::Arc;

use hashbrown::HashMap;

use super::Prompt;
use super::choice::{self, Place, Reach, Shape};
use crate::policy::Access;
use crate::record::identity::Id;
use crate::store::Transfer;
use crate::store::call::{self, Chain};
use crate::store::engine::Engine;
use crate::store::load::{self, Source};
use crate::sync::Mutex;
use crate::{Error, Result, TierKind};

pub struct Sought {
    chains: Vec<(Shape, Vec<Id>)>,
    /// The furthest position that may be restored.
    pub tokens: usize,
    /// Where each block was before it was moved.
    lifted: Mutex<HashMap<Id, TierKind>>,
}

fn places(engine: &Engine, ids: &[Id]) -> Vec<Place> {
    let tiers = engine.locate(ids);
    let mut sizes = engine.stored_bytes(ids);
    if let Some(remote) = engine.remote.as_ref().filter(|_| tiers.contains(&Some(TierKind::Remote)))
    {
        for (size, slot) in sizes.iter_mut().zip(remote.tier.slots(ids, engine.is_fresh())) {
            *size = size.or(slot.map(|slot| slot.entry().bytes as usize));
        }
    }
    tiers
        .into_iter()
        .zip(sizes)
        .map(|(tier, size)| Some((tier?, size.unwrap_or(1) as u64)))
        .collect()
}

impl Sought {
    pub fn new<K: AsRef<[u8]>>(prompt: &Prompt<'_, K>) -> Result<Self> {
        let (mut chains, mut tokens) = (Vec::new(), prompt.tokens);
        for strand in prompt.strands {
            if strand.shape.block_tokens == 0 {
                return Err(Error::Invalid("a block must hold at least one token".into()));
            }
            tokens = tokens.min(strand.keys.len().saturating_mul(strand.shape.block_tokens));
            chains.push((strand.shape, call::ids(strand.namespace.id, strand.keys)?));
        }
        Ok(Self { chains, tokens, lifted: Mutex::default() })
    }

    /// The chains of which the remote may have more than this host has.
    pub fn not_on_host(&self, engine: &Engine) -> Vec<(Shape, Vec<Id>)> {
        let is_away = |tier: &Option<TierKind>| tier.is_none_or(|tier| tier == TierKind::Remote);
        let lacks = |(shape, ids): &&(Shape, Vec<Id>)| {
            engine.locate(&ids[shape.blocks(0..self.tokens)]).iter().any(is_away)
        };
        self.chains.iter().filter(lacks).cloned().collect()
    }

    /// Asks the remote for one chain. A window is of use only where the whole chains reach.
    pub fn discover(&self, engine: &Engine, shape: Shape, ids: &[Id]) {
        let Some(remote) = engine.working_remote() else { return };
        let Some(window) = shape.window_blocks else { return engine.discover(remote, ids, false) };
        let reach = |(shape, ids): &(Shape, Vec<Id>)| {
            engine.locate(ids).iter().take_while(|tier| tier.is_some()).count() * shape.block_tokens
        };
        let whole = self.chains.iter().filter(|(shape, _)| shape.window_blocks.is_none());
        let tokens = whole.map(reach).fold(self.tokens, usize::min);
        engine.discover_window(remote, &ids[..tokens / shape.block_tokens], window, false);
    }

    pub fn reaches(&self, engine: &Engine, computed: usize) -> Vec<Reach> {
        let placed = self.chains.iter().map(|(shape, ids)| (*shape, places(engine, ids)));
        choice::reaches(&placed.collect::<Vec<_>>(), computed..self.tokens)
    }

    /// Starts copying nearer those blocks of `tokens` whose fastest tier is `from`. It counts no
    /// use: the load will. Returns each chain's transfer, and the mean size of its blocks.
    pub fn lift(
        &self,
        engine: &Arc<Engine>,
        tokens: Range<usize>,
        from: TierKind,
    ) -> Vec<(Transfer, u64)> {
        let lift = |(shape, ids): &(Shape, Vec<Id>)| {
            let blocks = shape.blocks(tokens.clone());
            let own = &ids[blocks.clone()];
            let places = places(engine, own);
            let bytes = |at: usize| places[at].filter(|(tier, _)| *tier == from).map(|it| it.1);
            let wanted: Vec<_> = (0..own.len()).filter(|&at| bytes(at).is_some()).collect();
            let total_bytes: u64 = wanted.iter().filter_map(|&at| bytes(at)).sum();
            let mean_bytes = total_bytes.checked_div(wanted.len() as u64)?;
            self.lifted.lock().extend(wanted.iter().map(|&at| (own[at], from)));
            let chain = Chain::new(engine, ids[..blocks.end].to_vec(), blocks.start, Access::Move);
            let sources =
                if from == TierKind::Remote { vec![Source::Remote] } else { load::drives(engine) };
            let progress = load::lift(engine.clone(), chain, sources, |at| bytes(at).is_some());
            Some((Transfer(progress), mean_bytes))
        };
        self.chains.iter().filter_map(lift).collect()
    }

    pub fn sources(&self, engine: &Engine, ids: &[Id]) -> Vec<Option<TierKind>> {
        let lifted = self.lifted.lock();
        let source = |(tier, id): (Option<_>, _)| tier.map(|tier| *lifted.get(id).unwrap_or(&tier));
        engine.locate(ids).into_iter().zip(ids).map(source).collect()
    }
}
