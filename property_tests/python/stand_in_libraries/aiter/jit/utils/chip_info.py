def get_cu_num():
    return 256
