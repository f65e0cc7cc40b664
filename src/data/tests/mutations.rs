//! Damaged files give problems or a sound data set, never a panic.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::formats::layouts;
use super::*;

/// What is put into a file, between bars.
const SCRAPS: &str = "| |\n|\r|,|;|=|-|.|e99|0|9999999999999999999999|nan|\"|<|>|]|:|é|\0";

proptest! {
    #![proptest_config(crate::config::tests::seeded(400))]

    #[test]
    fn text_files(
        (files, paths) in select(layouts()),
        victim: Index,
        edits in vec((any::<Index>(), 0..4usize, select(Vec::from_iter(SCRAPS.split('|')))), 1..4),
    ) {
        let texts: Vec<_> = texts(&files).filter(|file| !files::is_image(file.0.as_ref())).collect();
        let folder = Folder::saved(&files, |name, text| {
            let mut bytes = text.as_bytes().to_vec();
            for (at, length, scrap) in edits.iter().filter(|_| name == victim.get(&texts).0) {
                let start = at.index(bytes.len() + 1);
                bytes.splice(start..bytes.len().min(start + length), scrap.bytes());
            }
            bytes
        });
        let Dataset { classes, train, valid, .. } = folder.check(paths[0]).dataset;
        for Object { class, bounds, .. } in train.iter().chain(&valid).flat_map(|s| &s.objects) {
            prop_assert!(*class < classes.len() && bounds.w > 0.0 && bounds.h > 0.0);
            prop_assert!(bounds.corners().iter().all(|edge| (-0.001..1.001).contains(edge)));
        }
    }
}
