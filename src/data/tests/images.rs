//! Decoding, and remembering that an image decodes.

use std::time::Duration;

use super::super::verdicts::Verdicts;
use super::*;

const SAVED: [&[u8]; 4] = [
    include_bytes!("../../../tests/images/progressive.jpg"),
    include_bytes!("../../../tests/images/cmyk.jpg"),
    include_bytes!("../../../tests/images/palette.png"),
    include_bytes!("../../../tests/images/turned.jpg"),
];

fn decoded(bytes: &[u8]) -> RgbImage {
    decode(&Folder::of("").file("a.jpg", bytes).path("a.jpg")).unwrap()
}

#[test]
fn every_encoding_gives_the_same_pixels() {
    let halves =
        |colours: [[u8; 3]; 2]| RgbImage::from_fn(32, 16, |x, _| Rgb(colours[x as usize / 16]));
    let (colour, grey) = (halves([[200, 40, 40], [40, 80, 220]]), halves([[30; 3], [170; 3]]));
    let [from_colour, from_grey] = [&colour, &grey].map(|image| DynamicImage::from(image.clone()));
    let written = [
        (encode(from_colour.to_rgba8(), ImageFormat::Png), &colour),
        (encode(from_colour.to_rgb16(), ImageFormat::Png), &colour),
        (encode(from_colour.to_rgb16(), ImageFormat::Tiff), &colour),
        (encode(colour.clone(), ImageFormat::WebP), &colour),
        (encode(colour.clone(), ImageFormat::Gif), &colour),
        (encode(from_grey.to_luma_alpha16(), ImageFormat::Png), &grey),
        (encode(from_grey.to_luma8(), ImageFormat::Jpeg), &grey),
        ([SAVED[0], b"\xff\xda a video follows"].concat(), &colour),
    ];
    let saved = SAVED.map(|bytes| (bytes.to_vec(), &colour));
    for (index, (bytes, expected)) in saved.into_iter().chain(written).enumerate() {
        let image = decoded(&bytes);
        assert_eq!(image.dimensions(), (32, 16));
        assert!(image.iter().zip(expected.iter()).all(|(a, b)| a.abs_diff(*b) <= 2), "{index}");
    }
}

#[test]
fn a_gif_counts_unless_it_has_a_converted_copy() {
    let (folder, gif) = (project(&[CAT]), encode(RgbImage::new(40, 20), ImageFormat::Gif));
    folder.remove("x.data").file("0.gif", &gif).file("1.GIF", &gif).file("1.txt", DOG);
    let names = Vec::from_iter(folder.clean("").train.iter().map(|s| files::name(&s.image)));
    assert_eq!(names, ["0.png", "1.gif"]);
}

#[test]
fn pixel_boxes_refer_to_the_turned_image() {
    let folder = Folder::of("");
    folder.file("a.jpg", SAVED[3]).file("a.xml", xml("dog").replace(">40<", ">0<"));
    let sample = &folder.clean("").train[0];
    assert_eq!((sample.width, sample.height, sample.objects[0].bounds.w), (32, 16, 20.0 / 32.0));
}

#[test]
fn cut_and_huge_images_are_refused() {
    let message =
        |bytes: &[u8]| format!("{:#}", Encoded::new(bytes).and_then(Encoded::verify).unwrap_err());
    for bytes in SAVED {
        (0..bytes.len() - 20).step_by(7).for_each(|length| _ = message(&bytes[..length]));
    }
    assert!(message(&SAVED[0][..SAVED[0].len() - 4]).ends_with("it is cut short"));
    assert!(message(b"P6 20000 20000 255 ").contains("20000×20000 pixels; the limit is"));
}

#[test]
fn a_turned_image_shrinks_as_its_upright_twin_does() {
    let [turned, upright] = [SAVED[3], &encode(decoded(SAVED[3]), ImageFormat::Png)].map(|bytes| {
        let mut pixels = [0; 3 * 12 * 5];
        Encoded::new(bytes).unwrap().decode([12, 5], false, &mut pixels).unwrap();
        pixels
    });
    assert!(turned.iter().zip(upright).all(|(a, b)| a.abs_diff(b) <= 1));
    assert!(turned[0] > 190 && turned[3 * 11] < 50);
}

/// Images are decoded over earlier ones, of which nothing may show.
#[test]
fn a_damaged_jpeg_that_decodes_fills_every_pixel() {
    let pattern = RgbImage::from_fn(40, 30, |x, y| Rgb([x * y, 6 * x, 8 * y].map(|v| v as u8)));
    let mut decoded = 0;
    for whole in [SAVED[0], SAVED[1], &encode(pattern, ImageFormat::Jpeg)] {
        for length in 2..whole.len() {
            let bytes = [&whole[..length], &[0xff, 0xd9]].concat();
            let runs = [(false, 0), (false, 255), (true, 0), (true, 255)];
            let [over_black, over_white, partly, again] = runs.map(|(partly, earlier)| {
                let encoded = Encoded::new(&bytes).ok()?;
                let size @ [width, height] = encoded.size();
                let mut pixels = vec![earlier; (3 * width * height) as usize];
                let form = encoded.decode(size, partly, &mut pixels).ok()?;
                Some(pixels[..form.bytes()].to_vec())
            });
            assert!(over_black == over_white && partly == again, "cut at {length}");
            assert!(partly.is_some() || over_black.is_none(), "cut at {length}");
            decoded += usize::from(over_black.is_some());
        }
    }
    assert!(decoded > 100);
}

#[test]
fn verdicts_on_whole_images_last_until_size_or_time_changes() {
    let folder = Folder::of("set/a.png");
    let (image, png) = (folder.path("set/a.png"), picture("cut"));
    let cut = folder.file("set/cut.png", &png[..png.len() - 20]).path("set/cut.png");
    let open = || Verdicts::open(Some(&folder.path("cache")), &folder.path("set"));
    for (file, trusts_headers) in [(&cut, true), (&image, false)] {
        let mut verdicts = open();
        verdicts.trusts_headers = trusts_headers;
        verdicts.remember(verdicts.examine(file).unwrap());
        verdicts.save().unwrap();
    }
    assert!(open().examine(&cut).is_err());

    // Only a remembered verdict can pass a file of zeros.
    let before = fs::metadata(&image).unwrap();
    let wipe = |length: u64, later| {
        let file = fs::File::create(&image).unwrap();
        file.set_len(length).unwrap();
        file.set_modified(before.modified().unwrap() + Duration::from_secs(later)).unwrap();
        open().examine(&image).map(|verdict| verdict.width).ok()
    };
    let length = before.len();
    assert_eq!([wipe(length, 2), wipe(length + 1, 0), wipe(length, 0)], [None, None, Some(40)]);
    let cache = fs::read_dir(folder.path("cache")).unwrap().next().unwrap().unwrap().path();
    fs::write(&cache, &fs::read(&cache).unwrap()[1..]).unwrap();
    assert!(open().examine(&image).is_err());
}

#[test]
fn a_drawing_in_the_alpha_channel_shows() {
    let shown = |pixels: [[u8; 4]; 2]| {
        let image = image::RgbaImage::from_fn(2, 1, |x, _| pixels[x as usize].into());
        decoded(&encode(image, ImageFormat::Png)).into_raw()
    };
    assert_eq!(shown([[0, 0, 0, 255], [0, 0, 0, 0]]), [0, 0, 0, 255, 255, 255]);
    assert_eq!(shown([[250, 250, 250, 255], [250, 250, 250, 0]]), [250, 250, 250, 0, 0, 0]);
    assert_eq!(shown([[1, 2, 3, 255], [4, 5, 6, 0]]), [1, 2, 3, 4, 5, 6]);
}

#[test]
fn deep_images_of_a_narrow_range_get_a_warning() {
    let folder = project(&[CAT]);
    let problems = |step: u32| {
        let value = |x, y| image::Luma([(7500 + step * (40 * y + x)) as u16]);
        let image = image::ImageBuffer::<_, Vec<u16>>::from_fn(40, 20, value);
        folder.file("0.png", encode(image, ImageFormat::Png)).check("x.data").problems
    };
    assert!(problems(1)[0].message.contains("only a few levels"));
    assert_eq!(problems(50), []);
}
