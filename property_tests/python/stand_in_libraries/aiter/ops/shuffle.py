def shuffle_weight(weight, layout):
    assert layout == (16, 16)
    return weight.flip(-2)
