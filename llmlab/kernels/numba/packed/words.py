"""The numbers through which the driver tells a format's kernel what to do."""

# A layout's 64-bit words: the address of the format's kernel, the tokens that it takes at once, the
# bytes of a prepared row of x, the matrix's width, and the address of a table of every float16.
# Then each part has its offset in the matrix's bytes and the bytes in one of its rows.
KERNEL, SEVERAL, ROOM, COLUMNS, HALVES, PARTS = range(6)

# The words of one call of a kernel. It multiplies the rows FIRST to END of MATRIX by TOKENS
# prepared rows at SOURCE, and writes float32 `[tokens, PANEL]` at TARGET. With no tokens, it
# prepares the float32 row at SOURCE. One that widens writes those rows of the matrix at TARGET.
# A prefetch that would reach the address STOP goes on at NEXT, where the thread will read next.
TOKENS, MATRIX, FIRST, END, SOURCE, TARGET, STOP, NEXT, FRAME = range(9)
PANEL = 64
AHEAD = 12 * 1024  # bytes; waiting for memory is most of a product, and less left it idle

FLOATS, INTEGERS, WIDEN = "floats", "integers", "widen"  # what a kernel does
