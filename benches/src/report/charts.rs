//! The results as SVG charts. Axes are logarithmic, because the backends differ by orders of magnitude.

use std::ops::Range;
use std::path::Path;

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::{collect_distinct, format_label, format_number, is_peer};
use crate::{ResultRecord, Workload};

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type Curve = (String, Vec<(f64, f64)>);

const WIDTH: u32 = 920;
const ROW_HEIGHT: u32 = 20;
const CURVES_HEIGHT: u32 = 400;
const FONT: &str = "sans-serif";
const EXPIRY_COLOR: RGBColor = RGBColor(31, 119, 180);
const PEER_COLOR: RGBColor = RGBColor(140, 140, 140);
const GRID_COLOR: RGBColor = RGBColor(228, 228, 228);
const COLORS: [u32; 10] =
    [0x1f77b4, 0xff7f0e, 0x2ca02c, 0xd62728, 0x9467bd, 0x8c564b, 0xe377c2, 0x333333, 0xbcbd22, 0x17becf];
const QUANTILES: [(&str, &str); 5] =
    [("p50_ms", "50%"), ("p90_ms", "90%"), ("p99_ms", "99%"), ("p999_ms", "99.9%"), ("max_ms", "worst")];

pub fn draw_charts(records: &[ResultRecord], out: &Path) -> Result<()> {
    let select_records = |workload| records.iter().filter(move |record| record.workload == workload);
    let default_cases = |workload| {
        select_records(workload).filter(|record| !record.case.contains("--") || record.case.starts_with("--for"))
    };

    let rates =
        Workload::STANDARD[..5].iter().map(|&name| (format!("{name}, timers a second"), default_cases(name).collect()));
    draw_dots(&out.join("rates.svg"), "per_s", rates.collect())?;
    draw_dots(
        &out.join("bytes.svg"),
        "bytes",
        vec![("bytes per timer".into(), default_cases(Workload::Size).collect())],
    )?;

    let lateness = default_cases(Workload::Lateness).map(|record| {
        let points = (0..).zip(QUANTILES).filter_map(|(x, (name, _))| Some((f64::from(x), *record.metrics.get(name)?)));
        (format_label(record), points.collect())
    });
    let quantile_name = |x: f64| QUANTILES[x as usize].1.to_owned();
    let panels = vec![("lateness in ms, by share of timers".to_owned(), lateness.collect())];
    draw_curves(&out.join("lateness.svg"), panels, quantile_name)?;

    let cost = |workload: Workload| {
        let curve = |name: String| {
            let point = |record: &ResultRecord| {
                let pending: f64 = record.case.strip_prefix("--pending ")?.parse().ok()?;
                Some((pending.max(1.0).log10(), 1e6 / record.metrics.get("per_s")?))
            };
            let mut points: Vec<_> =
                select_records(workload).filter(|record| format_label(record) == name).filter_map(point).collect();
            points.sort_by(|a, b| a.0.total_cmp(&b.0));
            (name, points)
        };
        let curves = collect_distinct(select_records(workload).map(format_label)).into_iter().map(curve);
        (format!("{workload}: µs per timer, by timers already pending"), curves.collect())
    };
    draw_curves(&out.join("pending.svg"), vec![cost(Workload::Schedule), cost(Workload::Cancel)], |x| {
        format_number(10_f64.powf(x))
    })
}

/// A panel for each title, with a labelled dot for each record.
fn draw_dots(path: &Path, metric: &str, mut panels: Vec<(String, Vec<&ResultRecord>)>) -> Result<()> {
    panels.retain(|(_, records)| !records.is_empty());
    let value = |record: &ResultRecord| record.metrics.get(metric).copied().unwrap_or(f64::NAN);
    let Some(axis) = compute_log_range(panels.iter().flat_map(|(_, records)| records).map(|record| value(record)))
    else {
        return Ok(());
    };
    let height = |records: &[&ResultRecord]| 70 + ROW_HEIGHT * records.len() as u32;
    let root = create_canvas(path, panels.iter().map(|(_, records)| height(records)).sum())?;
    let mut rest = root.clone();
    for (title, records) in &panels {
        let panel;
        (panel, rest) = rest.split_vertically(height(records));
        let mut chart = ChartBuilder::on(&panel)
            .caption(title, (FONT, 19))
            .margin(8)
            .margin_left(230)
            .margin_right(60)
            .x_label_area_size(24)
            .build_cartesian_2d(axis.clone().log_scale(), records.len() as f64 - 0.4..-0.6)?;
        let mut mesh = chart.configure_mesh();
        mesh.disable_y_mesh().light_line_style(TRANSPARENT).bold_line_style(GRID_COLOR);
        mesh.label_style((FONT, 15)).x_label_formatter(&|&x| format_number(x)).draw()?;
        for (row, record) in (0..).map(f64::from).zip(records) {
            let color = if is_peer(record) { PEER_COLOR } else { EXPIRY_COLOR };
            let (start, dot) = ((axis.start, row), (value(record), row));
            let area = chart.plotting_area();
            area.draw(&PathElement::new([start, dot], color.mix(0.4)))?;
            area.draw(
                &(EmptyElement::at(start) + Text::new(format_label(record), (-8, 0), build_text_style(HPos::Right))),
            )?;
            let number = Text::new(format_number(dot.0), (10, 0), build_text_style(HPos::Left));
            area.draw(&(EmptyElement::at(dot) + Circle::new((0, 0), 5, color.filled()) + number))?;
        }
    }
    Ok(root.present()?)
}

/// A panel for each title. The horizontal axis is labelled at whole numbers.
fn draw_curves(path: &Path, mut panels: Vec<(String, Vec<Curve>)>, x_label: impl Fn(f64) -> String) -> Result<()> {
    panels.iter_mut().for_each(|(_, curves)| curves.retain(|(_, points)| !points.is_empty()));
    panels.retain(|(_, curves)| !curves.is_empty());
    if panels.is_empty() {
        return Ok(());
    }
    let names = collect_distinct(panels.iter().flat_map(|(_, curves)| curves).map(|(name, _)| name));
    let root = create_canvas(path, CURVES_HEIGHT * panels.len() as u32)?;
    for ((title, curves), panel) in panels.iter().zip(root.split_evenly((panels.len(), 1))) {
        let (plot, legend) = panel.split_horizontally(WIDTH - 270);
        let points = || curves.iter().flat_map(|(_, points)| points);
        let Some(y_axis) = compute_log_range(points().map(|point| point.1)) else { continue };
        let (left, right) = points().fold((f64::MAX, f64::MIN), |(low, high), (x, _)| (low.min(*x), high.max(*x)));
        let mut chart = ChartBuilder::on(&plot)
            .caption(title, (FONT, 19))
            .margin(12)
            .x_label_area_size(26)
            .y_label_area_size(48)
            .build_cartesian_2d(left - 0.1..right + 0.1, y_axis.clone().log_scale())?;
        let whole = |x: &f64| if (x - x.round()).abs() < 1e-6 { x_label(x.round()) } else { String::new() };
        let mut mesh = chart.configure_mesh();
        mesh.light_line_style(TRANSPARENT).bold_line_style(GRID_COLOR).label_style((FONT, 15));
        mesh.x_labels(5).x_label_formatter(&whole).y_label_formatter(&|&y| format_number(y)).draw()?;

        // The legend is in the order of the curves' right ends.
        let mut curves: Vec<_> = curves.iter().collect();
        curves.sort_by(|(_, a), (_, b)| b[b.len() - 1].1.total_cmp(&a[a.len() - 1].1));
        for (row, (name, points)) in (0..).zip(curves) {
            let index = names.iter().position(|other| *other == name).unwrap_or(0);
            let [_, red, green, blue] = COLORS[index % COLORS.len()].to_be_bytes();
            let color = RGBColor(red, green, blue);
            let marker = ShapeStyle { color: color.into(), filled: index < COLORS.len(), stroke_width: 2 };
            let points = || points.iter().map(|&(x, y)| (x, y.max(y_axis.start)));
            chart.draw_series(LineSeries::new(points(), color.stroke_width(2)))?;
            chart.draw_series(points().map(|point| Circle::new(point, 4, marker)))?;
            let entry = EmptyElement::at((12, 50 + row * ROW_HEIGHT as i32)) + Circle::new((0, 0), 4, marker);
            legend.draw(&(entry + Text::new(name.clone(), (12, 0), build_text_style(HPos::Left))))?;
        }
    }
    Ok(root.present()?)
}

fn create_canvas(path: &Path, height: u32) -> Result<Area<'_>> {
    let root = SVGBackend::new(path, (WIDTH, height)).into_drawing_area();
    // Opaque, so that it is legible on a dark page too.
    root.fill(&WHITE)?;
    Ok(root)
}

fn build_text_style(align: HPos) -> TextStyle<'static> {
    TextStyle::from((FONT, 15)).pos(Pos::new(align, VPos::Center))
}

/// The powers of ten around the positive values.
fn compute_log_range(values: impl Iterator<Item = f64>) -> Option<Range<f64>> {
    let exponents: Vec<_> = values.filter(|&value| value > 0.0).map(|value| value.log10().floor() as i32).collect();
    // The lower bound is slightly reduced, because rounding would otherwise drop the first label.
    Some(0.999 * 10_f64.powi(*exponents.iter().min()?)..10_f64.powi(exponents.iter().max()? + 1))
}
