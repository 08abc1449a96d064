//! The report's sentences and tables, which the terminal and the page share.

use super::{Choice, Report, Step, Wake};
use crate::input::{Seconds, Share};
use crate::output::{inert, table};
use crate::plan::scenario::{Basis, Input, Sla};
use crate::plan::simulation::{Costs, Strategy, cheapest};

/// A whole number with its thousands set apart.
pub fn grouped(number: f64) -> String {
    let digits = format!("{:.0}", number.abs());
    let groups = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy);
    groups.collect::<Vec<_>>().join(",")
}

/// A heading and its rows.
pub type Table<const N: usize> = ([&'static str; N], Vec<[String; N]>);

impl Report {
    pub fn money(&self, amount: f64) -> String {
        let space = if self.currency.ends_with(char::is_alphabetic) { " " } else { "" };
        format!("{}{space}{}", self.currency, grouped(amount))
    }

    pub fn promise(&self) -> String {
        let Sla { first_token_seconds, percentile, output_tokens_per_second, concurrency } =
            self.sla;
        let (share, time) = (Share(percentile), Seconds(first_token_seconds));
        let mut text = format!("SLA: {share} of first tokens within {time}");
        if output_tokens_per_second > 0.0 {
            text +=
                &format!(", room for {} output tokens a second", grouped(output_tokens_per_second));
        }
        if concurrency > 0 {
            text += &format!(", room for {concurrency} requests at once");
        }
        let measured = self.inputs.iter().filter(|input| input.basis == Basis::Measured).count();
        format!("{text}. Inputs: {measured} measured, {} assumed.", self.inputs.len() - measured)
    }

    pub fn verdict(&self) -> String {
        let Some(best) = cheapest(&self.strategies) else {
            let nearest =
                self.strategies.iter().min_by(|a, b| a.late_share.total_cmp(&b.late_share));
            let limit = nearest.and_then(|strategy| strategy.limited_by).unwrap_or_default();
            return format!("No strategy keeps the SLA. The nearest is limited by {limit}.");
        };
        let (cost, always) =
            (self.money(best.cost_per_year), self.money(self.strategies[0].cost_per_year));
        let mut text =
            format!("Recommended: {}, at {cost} a year (always on: {always}). ", best.name);
        text += &match (best.base_replicas, best.max_replicas) {
            (base, most) if base == most || best.target_load.is_none() => {
                format!("Replicas: {most}")
            }
            (base, most) => format!("Replicas: {base} to {most}"),
        };
        if let Some(target) = best.target_load.filter(|_| best.base_replicas < best.max_replicas) {
            text += &format!(", scaled to keep each {} busy", Share(target));
        }
        if let Some(lead) = best.prewarm_seconds {
            text += &format!(", pre-warmed {} before business hours", Seconds(lead));
        }
        text + "."
    }

    pub fn service(&self) -> Table<7> {
        let row = |it: &Strategy| {
            [
                it.name.clone(),
                self.money(it.cost_per_year),
                grouped(it.max_gpus),
                it.first_token_seconds
                    .map_or("never".into(), |seconds| Seconds(seconds).to_string()),
                format!("{:.2}%", it.late_share * 100.0),
                if it.meets_sla { "holds" } else { "FAILS" }.into(),
                it.limited_by.unwrap_or("nothing").into(),
            ]
        };
        let heading =
            ["Strategy", "A year", "Most GPUs", "First token", "Late", "SLA", "Limited by"];
        (heading, self.strategies.iter().map(row).collect())
    }

    fn costs(
        &self,
        title: &'static str,
        of: fn(&Strategy) -> Option<Costs>,
        show: fn(f64) -> String,
    ) -> Table<7> {
        let row = |strategy: &Strategy| {
            let part = |part: usize| of(strategy).map_or("-".into(), |it| show(it.parts()[part]));
            let total = of(strategy).map_or("-".into(), |costs| show(costs.total()));
            [strategy.name.clone(), part(0), part(1), part(2), part(3), part(4), total]
        };
        let [gpus, power, storage, network, operations] = Costs::NAMES;
        let heading = [title, gpus, power, storage, network, operations, "Total"];
        (heading, self.strategies.iter().map(row).collect())
    }

    pub fn yearly(&self) -> Table<7> {
        self.costs("A year", |it| Some(it.costs), grouped)
    }

    pub fn per_million(&self) -> Table<7> {
        self.costs(
            "A million tokens",
            |it| it.costs_per_million_tokens,
            |cost| format!("{cost:.4}"),
        )
    }

    fn waking(&self) -> Table<6> {
        let row = |wake: &Wake| {
            let [node, weights, engine, prompt] = wake.phases().map(|it| Seconds(it).to_string());
            [wake.name().into(), node, weights, engine, prompt, Seconds(wake.seconds).to_string()]
        };
        let [node, weights, engine, prompt] = Wake::PHASES;
        (
            ["Wake from zero", node, weights, engine, prompt, "First token"],
            self.wakes.iter().map(row).collect(),
        )
    }

    pub fn swept(&self) -> Table<6> {
        let cells = |choice: &Option<Choice>| match choice {
            Some(it) => {
                [it.name.trim_end_matches(", with rewarm").into(), self.money(it.cost_per_year)]
            }
            None => ["none holds".into(), "-".into()],
        };
        let row = |step: &Step| {
            let ([plain, plain_cost], [ours, our_cost]) =
                (cells(&step.without_rewarm), cells(&step.with_rewarm));
            let (share, requests) = (Share(step.traffic_share), grouped(step.requests_per_week));
            [share.to_string(), requests, plain, plain_cost, ours, our_cost]
        };
        let heading =
            ["Traffic", "Requests a week", "Without rewarm", "A year", "With rewarm", "A year"];
        (heading, self.sweep.iter().map(row).collect())
    }

    pub fn sources(&self) -> Table<4> {
        let row = |input: &Input| {
            let basis = if input.basis == Basis::Measured { "measured" } else { "assumed" };
            [input.name.into(), input.value.clone(), basis.into(), input.source.clone()]
        };
        (["Input", "Value", "Basis", "From"], self.inputs.iter().map(row).collect())
    }

    pub fn describe(&self) -> String {
        fn text<const N: usize>((heading, rows): Table<N>) -> String {
            let heading = heading.map(str::to_uppercase);
            let cells = rows.iter().map(|row| row.each_ref().map(|cell| inert(cell)));
            if rows.is_empty() {
                String::new()
            } else {
                table(heading.each_ref().map(|it| &**it), cells)
            }
        }
        let parts = [
            inert(&self.title),
            text(self.sources()),
            self.notes.join("\n"),
            text(self.waking()),
            text(self.yearly()),
            text(self.per_million()),
            text(self.swept()),
            text(self.service()),
            format!("{}\n{}", self.promise(), inert(&self.verdict())),
        ];
        parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n\n")
    }
}
