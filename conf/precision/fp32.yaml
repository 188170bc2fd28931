compute: fp32
