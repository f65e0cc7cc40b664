//! Files as people really save them give the same result as clean ones.

use super::formats::{assert_pets, layouts};
use super::*;

#[test]
fn text_files_of_every_format() {
    const TABS: [(&str, &str); 4] =
        [(" 0.", "\t0."), (": ", ":\t"), (" = ", "\t=\t"), ("\n  ", "\n\t")];
    let ways: [fn(&str) -> Vec<u8>; 8] = [
        |text| text.replace('\n', "\r\n").into(),
        |text| text.replace('\n', "\r").into(),
        |text| format!("\u{feff}{text}").into(),
        |text| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        |text| format!("\n \n{}\n", text.replace('\n', "\n\n")).into(),
        |text| text.replace('\n', " \t \n").into(),
        |text| TABS.iter().fold(text.to_owned(), |text, (from, to)| text.replace(from, to)).into(),
        |text| text.trim_end().into(),
    ];
    for (files, paths) in layouts() {
        for way in ways {
            assert_pets(&Folder::saved(&files, |_, text| way(text)), paths[0]);
        }
    }
}

#[test]
fn yolo_lines() {
    let lines = [
        "1,0.5,0.375,0.5,0.25",
        "1, 0.5, 0.375, 0.5, 0.25,",
        "1 0.5,0.375,0.5,0.25",
        "1;0.5;0.375;0.5;0.25;",
        "1;0,5;0,375;0,5;0,25",
        "1 0,5 0,375 0,5 0,25",
        "1, 0,5, 0,375, 0,5, 0,25",
        "1,\"0,5\",\"0,375\",\"0,5\",\"0,25\"",
        "1.0 5e-1 3.75E-01 .5 +0.25",
        "1,000000e+00 5,0e-1 0,375 0,5 0,25",
        "1 0.25 0.25 0.75 0.3 0.5 0.5",
        "1 0.25 0.25 0.75 0.25 0.75 0.5 0.25 0.5",
    ];
    assert_eq!(objects(&project(&lines).clean("x.data").train), [[(1, BOX)]; 12]);
}

#[test]
fn keypoints_are_not_taken_for_polygons() {
    let with = |points: &[&str]| {
        project(&Vec::from_iter(points.iter().map(|points| DOG.replace('\n', " ") + points)))
    };
    let flagged = with(&["0.4 0.3 2 0.6 0.4 1", "0 0 0 0 0 0", "0.4 0.3 1"]);
    assert_eq!(objects(&flagged.clean("x.data").train), [[(1, BOX)]; 3]);
    let bare = with(&["0.4 0.3 0.6 0.4", "0.7 0.45 0 0"]);
    assert!(bare.check("x.data").problems[0].message.contains("`kpt_shape`"));
    bare.file("x.yaml", "train: all.list\nnames: [cat, dog]\nkpt_shape: [2, 2]");
    let Dataset { train, valid, .. } = bare.clean("x.yaml");
    assert_eq!(objects(&[train, valid].concat()), [[(1, BOX)]; 2]);
}

#[test]
fn an_empty_label_file_is_a_background_unless_another_has_labels() {
    let folder = project(&["", " \r\n", "", DOG]);
    folder.file("labels/2.txt", CAT);
    let expected = [vec![], vec![], vec![(0, BOX)], vec![(1, BOX)]];
    assert_eq!(objects(&folder.clean("x.data").train), expected);
}

fn voc(content: impl AsRef<[u8]>) -> Report {
    Folder::of("a.png").file("a.xml", content).check("")
}

#[test]
fn voc_files() {
    let part = "<part><name>head</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>2</xmax><ymax>2</ymax></bndbox></part><name>";
    let changes = [
        (">10</xmin", "> 10.0 </xmin"),
        (">5<", ">5,0<"),
        (">40<", ">0<"),
        ("<size><width>40</width><height>20</height></size>", ""),
        ("a.png", "stale.jpg"),
        ("<difficult>0</difficult>", ""),
        (">0</difficult", ">Unspecified</difficult"),
        ("<name>", part),
        (">dog<", ">\n  dog\n<"),
        (">10</xmin><ymin>5</ymin><xmax>30<", ">30</xmin><ymin>5</ymin><xmax>10<"),
    ];
    let mut files: Vec<Vec<u8>> =
        changes.map(|(from, to)| xml("dog").replace(from, to).into()).into();
    files.push(encoding_rs::WINDOWS_1252.encode(&xml("dog").replace("a.png", "é")).0.into());
    for report in files.iter().map(voc) {
        assert_eq!((report.problems, report.dataset.classes), (vec![], vec!["dog".into()]));
        assert_eq!(report.dataset.train[0].objects, [Object { bounds: BOX, ..Object::default() }]);
    }
    let object = |from, to| voc(xml("dog").replace(from, to)).dataset.train[0].objects[0].clone();
    assert_eq!(object(">30<", ">32.5<").bounds.w, 0.5625);
    assert!(object(">0</difficult", ">1</difficult").difficult);
}

#[test]
fn a_no_break_space_makes_no_new_class() {
    let folder = Folder::of("a.png|b.png");
    folder.file("a.xml", xml("hot dog")).file("b.xml", xml("hot\u{a0}dog"));
    assert_eq!(folder.clean("").classes, ["hot dog"]);
}

#[test]
fn boxes_shrink_with_an_image_that_was_resized_after_labelling() {
    let report = voc(xml("dog").replace(">40<", ">80<").replace(">20<", ">40<"));
    assert_eq!(report.dataset.train[0].objects[0].bounds.w, 0.25);
    assert!(report.problems[0].message.starts_with("states 80×40"));
}
