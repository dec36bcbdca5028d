def fp8_w8a8_moe_quant_config(w1_scale, w2_scale, block_shape):
    assert block_shape == [128, 128]
    return w1_scale, w2_scale
