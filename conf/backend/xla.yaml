name: xla
