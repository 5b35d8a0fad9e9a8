#include "textflag.h"

// func copyNonTemporal(dst, src *byte, n int)
TEXT ·copyNonTemporal(SB), NOSPLIT, $0-24
	MOVQ dst+0(FP), AX
	MOVQ src+8(FP), BX
	MOVQ n+16(FP), DX
	XORQ CX, CX

again:
	VMOVDQU  (BX)(CX*1), Y0
	VMOVDQU  32(BX)(CX*1), Y1
	VMOVDQU  64(BX)(CX*1), Y2
	VMOVDQU  96(BX)(CX*1), Y3
	VMOVNTDQ Y0, (AX)(CX*1)
	VMOVNTDQ Y1, 32(AX)(CX*1)
	VMOVNTDQ Y2, 64(AX)(CX*1)
	VMOVNTDQ Y3, 96(AX)(CX*1)
	ADDQ     $128, CX
	CMPQ     CX, DX
	JB       again
	VZEROUPPER
	RET

// func sfence()
TEXT ·sfence(SB), NOSPLIT, $0-0
	SFENCE
	RET
