#include "textflag.h"

// FOLD multiplies sum by the fold constants in factors and XORs in next. It clobbers scratch.
#define FOLD(sum, factors, next, scratch) \
	VPCLMULQDQ $0x11, factors, sum, scratch \
	VPCLMULQDQ $0x00, factors, sum, sum     \
	VPXOR      next, scratch, scratch       \
	VPXOR      scratch, sum, sum

// LOAD loads a 128-byte block, and also stores it if dst (DI) is not nil.
#define LOAD(a, b, c, d, done) \
	VMOVDQU (SI)(DX*1), a   \
	VMOVDQU 32(SI)(DX*1), b \
	VMOVDQU 64(SI)(DX*1), c \
	VMOVDQU 96(SI)(DX*1), d \
	TESTQ   DI, DI          \
	JZ      done            \
	VMOVDQU a, (DI)(DX*1)   \
	VMOVDQU b, 32(DI)(DX*1) \
	VMOVDQU c, 64(DI)(DX*1) \
	VMOVDQU d, 96(DI)(DX*1) \
done:                       \
	ADDQ    $128, DX

TEXT ·foldBlocks(SB), NOSPLIT, $0-72
	MOVQ  constants+8(FP), BX
	MOVL  r+16(FP), AX
	MOVQ  dst_base+24(FP), DI
	MOVQ  b_base+48(FP), SI
	MOVQ  b_len+56(FP), CX
	XORL  DX, DX
	LOAD(Y0, Y1, Y2, Y3, first)
	VMOVD AX, X4
	VPXOR Y4, Y0, Y0

	VBROADCASTI128 (BX), Y4

block:
	LOAD(Y9, Y10, Y11, Y12, later)
	FOLD(Y0, Y4, Y9, Y5)
	FOLD(Y1, Y4, Y10, Y6)
	FOLD(Y2, Y4, Y11, Y7)
	FOLD(Y3, Y4, Y12, Y8)
	CMPQ DX, CX
	JB   block

	VBROADCASTI128 16(BX), Y4
	FOLD(Y0, Y4, Y1, Y5)
	FOLD(Y0, Y4, Y2, Y5)
	FOLD(Y0, Y4, Y3, Y5)

	VEXTRACTI128 $1, Y0, X1
	VMOVDQU      32(BX), X4
	FOLD(X0, X4, X1, X5)

	MOVQ    folded+0(FP), DI
	VMOVDQU X0, (DI)
	VZEROUPPER
	RET
