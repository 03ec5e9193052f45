package archive

const maxLineBytes = 128 << 20
