use super::*;

#[test]
fn tiny() {
    let mut config = Config::load(Path::new("cfg/tiny.toml"), &[]).unwrap();
    config.set_classes(3).unwrap();
    assert_eq!(config.network().unwrap().nodes[8].output.to_string(), "8x8x24");
}
