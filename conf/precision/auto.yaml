compute: auto
