use super::*;
use crate::config::Precision;
use crate::verify::tests::{Sabotaged, target};
use crate::verify::{self, Case, Trials};

fn wrong(variant: &'static str) -> Box<dyn Case> {
    Box::new(Sabotaged { variant, at: 0, factor: 2.0, term: 0.0 })
}

/// The reduction that `auto` picks, after which comes another.
fn usual(target: &Target) -> &'static str {
    verify::pick(target, &*wrong("")).unwrap().choice.variant.leak()
}

#[test]
fn first_use_steers_auto_away_from_a_wrong_kernel() {
    let target = target(Precision::F32);
    let name = usual(&target);
    let excluded = first_use::check(&target, &[[wrong(name), wrong(name)]]).unwrap();
    assert_eq!(excluded, [name]);
    assert_ne!(usual(&Target { excluded, ..target }), name);
}

#[test]
fn the_search_rejects_a_wrong_kernel_and_keeps_a_winner_for_each_name() {
    let mut target = target(Precision::F32);
    let (name, mut winners) = (usual(&target), Winners::new());
    let (case, trials) = (wrong(name), Trials { timed: true, ..Trials::default() });
    let results = trials.run(&target, &*case, &trials.choices(&target, &*case, |_| true)).unwrap();
    let work = Work { chosen: verify::pick(&target, &*case).unwrap(), case, layers: vec![] };
    let found = search::rank(&target, work, results, &mut winners).unwrap();
    assert_eq!((found.tried, found.rejected, found.before), (8, 1, None));

    let best = found.best.unwrap().choice.variant;
    assert_ne!(best, name);
    assert_eq!(usual(&with_winners(&target, &winners)), best);
    target.kernels.reduce = Some("kahan".into());
    assert_eq!(usual(&with_winners(&target, &winners)), "kahan");
}
