//! Gives a kernel all its arguments as one, as each adds to the cost of a launch on NVIDIA's driver.
//!
//! A pointer is then a bare address, of whose use the driver knows nothing.

use std::collections::HashMap;

/// A [`super::Source`] that defines this has its kernels' arguments packed.
pub const PACKED: &str = "PACKED_ARGUMENTS";

/// Where an argument of `size` bytes goes after `end`. No type needs more alignment than this gives.
fn place(end: usize, size: usize) -> usize {
    end.next_multiple_of(1 << size.trailing_zeros().min(4))
}

/// Adds an argument to `packed`, and says where.
pub fn pack(packed: &mut Vec<u8>, argument: &[u8]) -> usize {
    let at = place(packed.len(), argument.len());
    packed.resize(at, 0);
    packed.extend(argument);
    at
}

/// The name and the size of a parameter such as `.param .align 4 .b8 name[12]`.
fn parameter(declaration: &str) -> Option<(&str, usize)> {
    let mut words = declaration.split_whitespace();
    let last = words.next_back()?;
    let bits: usize = words.find_map(|word| word.get(2..)?.parse().ok())?;
    let (name, count) = last.trim_end_matches(']').split_once('[').unwrap_or((last, "1"));
    Some((name, bits / 8 * count.parse::<usize>().ok()?))
}

/// Rewrites each kernel of a PTX text to take what [`pack`] makes of its arguments.
pub(super) fn rewrite(ptx: &str) -> Option<String> {
    let mut kernels = ptx.split(".entry ");
    let mut text = kernels.next()?.to_owned();
    for kernel in kernels {
        let (name, rest) = kernel.split_once('(')?;
        let (declarations, body) = rest.split_once(')')?;
        let (mut places, mut end) = (HashMap::new(), 0);
        for declaration in declarations.split(',') {
            let (parameter, size) = parameter(declaration)?;
            places.insert(parameter, place(end, size));
            end = place(end, size) + size;
        }
        // A tensor map at the start needs this alignment.
        text += &format!(".entry {name}(\n\t.param .align 64 .b8 {name}_param_0[{end}]\n)");
        for piece in body.split_inclusive([' ', '\t', '[', ']', '+', ';']) {
            let word = piece.trim_end_matches([']', '+', ';']);
            match places.get(word) {
                Some(at) => text += &format!("{name}_param_0+{at}{}", &piece[word.len()..]),
                None => text += piece,
            }
        }
    }
    Some(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernel_reads_each_argument_where_the_host_puts_it() {
        let ptx = ".entry k(\n\t.param .u32 k_param_0,\n\t.param .u64 .ptr .global .align 2 k_param_1,\n\
                   \t.param .align 4 .b8 k_param_2[12],\n\t.param .align 16 .b8 k_param_3[16]\n)\n{\n\
                   \tld.param.u64 \t%rd1, [k_param_1];\n\tld.param.u32 \t%r1, [k_param_2+4];\n\
                   \tmov.b64 \t%rd2, k_param_3;\n}";
        let expected = ".entry k(\n\t.param .align 64 .b8 k_param_0[48]\n)\n{\n\
                        \tld.param.u64 \t%rd1, [k_param_0+8];\n\tld.param.u32 \t%r1, [k_param_0+16+4];\n\
                        \tmov.b64 \t%rd2, k_param_0+32;\n}";
        assert_eq!(rewrite(ptx).unwrap(), expected);
        let mut packed = Vec::new();
        assert_eq!([4, 8, 12, 16].map(|size| pack(&mut packed, &vec![1; size])), [0, 8, 16, 32]);
        assert_eq!(packed.len(), 48);
    }
}
