//! Convolution, pooling and padding.

use lazuli::{Conv, Pool};

#[test]
#[rustfmt::skip]
fn convolution_pooling_and_padding_are_pytorchs() {
    super::check("convolutions", 1.0, &[
        ("conv1d", |x| x[0].conv1d(&x[1], &Conv::new().stride(2).padding(3).dilation(2))),
        ("causal", |x| x[0].conv1d(&x[1], &Conv::new().uneven_padding(3, 0).groups(4))),
        ("conv2d", |x| x[0].conv2d(&x[1], &Conv::new().stride([2, 1]).padding([1, 2]).dilation([1, 2]))),
        ("groups", |x| x[0].conv2d(&x[1], &Conv::new().padding(1).groups(2))),
        ("depthwise", |x| x[0].conv2d(&x[1], &Conv::new().stride(2).padding(1).groups(3))),
        ("infinite", |x| x[0].conv2d(&x[1], &Conv::new().stride(2))),
        ("conv_transpose1d", |x| x[0].conv_transpose1d(&x[1], &Conv::new().stride(3).padding(2).output_padding(1))),
        ("conv_transpose2d", |x| x[0].conv_transpose2d(&x[1], &Conv::new().groups(2).stride(2).padding(1))),
        ("dilated transpose", |x| x[0].conv_transpose2d(&x[1], &Conv::new().stride([2, 3]).dilation([2, 1]))),
        ("NaN transpose", |x| x[0].conv_transpose2d(&x[1], &Conv::new().stride(2))),
        ("max_pool1d", |x| x[0].max_pool1d(&Pool::new(4).stride(1).padding(2))),
        ("max_pool2d", |x| x[0].max_pool2d(&Pool::new(3).stride(2).padding(1))),
        ("ties", |x| x[0].max_pool2d(&Pool::new([2, 3]))),
        ("large windows", |x| x[0].max_pool2d(&Pool::new(11).stride([1, 2]).padding(5))),
        ("avg_pool1d", |x| x[0].avg_pool1d(&Pool::new(2).stride(3))),
        ("avg_pool2d", |x| x[0].avg_pool2d(&Pool::new(3).stride(2).padding(1))),
        ("pad_edge", |x| x[0].pad_edge(1, 2, 3)),
        ("pad_reflect", |x| x[0].pad_reflect(-1, 3, 1)),
        ("long reflection", |x| x[0].pad_reflect(0, 8, 11)),
    ]);
}
