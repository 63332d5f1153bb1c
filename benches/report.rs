//! One benchmark's figures and verdicts, as Markdown.

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/performance.md");

#[derive(Default)]
pub struct Report {
    /// The first is the heading.
    rows: Vec<Vec<String>>,
    verdicts: Vec<(String, bool)>,
    pub chart: Option<String>,
}

impl Report {
    pub fn row(&mut self, cells: impl IntoIterator<Item = impl ToString>) {
        self.rows.push(cells.into_iter().map(|cell| cell.to_string()).collect());
    }

    pub fn at_most(&mut self, what: &str, figure: f64, target: f64) {
        self.judge(what, figure, "most", target, figure <= target);
    }

    pub fn at_least(&mut self, what: &str, figure: f64, target: f64) {
        self.judge(what, figure, "least", target, figure >= target);
    }

    fn judge(&mut self, what: &str, figure: f64, bound: &str, target: f64, is_met: bool) {
        let verdict = if is_met { "met" } else { "**missed**" };
        self.verdicts.push((
            format!("- {what}: {}. Target: at {bound} {}, {verdict}.\n", short(figure), short(target)),
            is_met,
        ));
    }

    pub fn has_miss(&self) -> bool {
        self.verdicts.iter().any(|(_, is_met)| !is_met)
    }

    pub fn markdown(&self) -> String {
        let mut lines: Vec<_> =
            self.rows.iter().map(|cells| format!("| {} |\n", cells.join(" | "))).collect();
        if let Some(heading) = self.rows.first() {
            lines.insert(1, format!("|{}\n", "---|".repeat(heading.len())));
            lines.push("\n".into());
        }
        lines.iter().chain(self.verdicts.iter().map(|(line, _)| line)).map(|line| &**line).collect()
    }

    /// Replaces what stands between the page's two marks for this benchmark.
    pub fn write(&self, name: &str) {
        let (page, mark) = (std::fs::read_to_string(PAGE).unwrap(), format!("<!-- bench {name} -->\n"));
        let (before, rest) = page.split_once(&mark).expect("the benchmark's mark in the page");
        let after = &rest[rest.find("<!-- end -->").expect("the closing mark")..];
        std::fs::write(PAGE, format!("{before}{mark}\n{}\n{after}", self.markdown())).unwrap();
        if let Some(chart) = &self.chart {
            std::fs::write(PAGE.replace(".md", ".svg"), chart).unwrap();
        }
    }
}

/// Three digits that count, and no zeros after them.
pub fn short(figure: f64) -> String {
    let decimals = (2.0 - figure.abs().log10().floor()).clamp(0.0, 4.0) as usize;
    let text = format!("{figure:.decimals$}");
    if decimals > 0 { text.trim_end_matches('0').trim_end_matches('.').into() } else { text }
}

/// Several readings of one thing.
#[derive(Clone, Default)]
pub struct Sample(pub Vec<f64>);

impl Sample {
    pub fn quantile(&self, share: f64) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        sorted[((sorted.len() - 1) as f64 * share).round() as usize]
    }

    pub fn median(&self) -> f64 {
        self.quantile(0.5)
    }

    /// The median, with the least and the most.
    pub fn spread(&self) -> String {
        let [middle, least, most] = [0.5, 0.0, 1.0].map(|share| short(self.quantile(share)));
        if least == most { middle } else { format!("{middle} ({least}–{most})") }
    }
}

/// `BENCH_ROUNDS` overrides it, for a quick look.
pub fn rounds(usual: usize) -> usize {
    std::env::var("BENCH_ROUNDS").map_or(usual, |rounds| rounds.parse().expect("BENCH_ROUNDS"))
}
