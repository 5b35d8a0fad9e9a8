#include "textflag.h"

#define LOAD(at, sum) MOVL at(DI), sum; NOTL sum
#define STORE(at, sum) NOTL sum; MOVL sum, at(DI)
#define ADD(at) CRC32Q at(R8)(SI*1), AX; CRC32Q at(R9)(SI*1), BX; CRC32Q at(R10)(SI*1), CX; CRC32Q at(R11)(SI*1), DX

// func updateWords(sums *[Ways]uint32, a, b, c, d *byte, n int)
TEXT ·updateWords(SB), NOSPLIT, $0-48
	MOVQ sums+0(FP), DI
	MOVQ a+8(FP), R8
	MOVQ b+16(FP), R9
	MOVQ c+24(FP), R10
	MOVQ d+32(FP), R11
	MOVQ n+40(FP), R12
	XORQ SI, SI
	LOAD(0, AX)
	LOAD(4, BX)
	LOAD(8, CX)
	LOAD(12, DX)

words:
	ADD(0)
	ADD(8)
	ADDQ $16, SI
	CMPQ SI, R12
	JNE  words
	STORE(0, AX)
	STORE(4, BX)
	STORE(8, CX)
	STORE(12, DX)
	RET
