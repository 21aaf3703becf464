use crate::tally::Measurement;

/// On Kafka: the most CPU per message above the bare client's, in µs.
const KAFKA_EXTRA_CPU: f64 = 1.5;
/// On RabbitMQ: the least share of the bare client's rate.
const RABBITMQ_SHARE: f64 = 0.8;

pub struct Row {
    pub name: String,
    pub is_kafka: bool,
    pub bare: Vec<Measurement>,
    pub steadfast: Vec<Measurement>,
}

pub fn median(runs: &[Measurement]) -> Measurement {
    let of = |figure: fn(&Measurement) -> f64| {
        let mut values: Vec<f64> = runs.iter().map(figure).collect();
        values.sort_by(f64::total_cmp);
        values[values.len() / 2]
    };
    Measurement {
        per_second: of(|run| run.per_second),
        cpu_micros: of(|run| run.cpu_micros),
        peak_mib: of(|run| run.peak_mib),
    }
}

pub fn cell(Measurement { per_second, cpu_micros, peak_mib }: Measurement) -> String {
    format!("{:.1}k/s, {cpu_micros:.2} µs, {peak_mib:.0} MiB", per_second / 1000.0)
}

/// Prints a Markdown table, and says whether every target was met.
pub fn print(rows: &[Row]) -> bool {
    println!("| Source | Bare client | Steadfast | Share of bare rate | CPU above bare | Target |");
    println!("|---|---|---|---|---|---|");
    let mut all_met = true;
    for row in rows {
        let (bare, ours) = (median(&row.bare), median(&row.steadfast));
        let (share, extra) = (ours.per_second / bare.per_second, ours.cpu_micros - bare.cpu_micros);
        let (met, target) = if row.is_kafka {
            (extra <= KAFKA_EXTRA_CPU, format!("at most {KAFKA_EXTRA_CPU} µs above"))
        } else {
            (share >= RABBITMQ_SHARE, format!("at least {:.0}%", RABBITMQ_SHARE * 100.0))
        };
        all_met &= met;
        let (percent, verdict) = (share * 100.0, if met { "met" } else { "**missed**" });
        println!(
            "| {} | {} | {} | {percent:.0}% | {extra:.2} µs | {target}: {verdict} |",
            row.name,
            cell(bare),
            cell(ours)
        );
    }
    all_met
}
