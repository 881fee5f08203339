#include "textflag.h"

TEXT ·PrefetchLine(SB), NOSPLIT, $0-8
	MOVQ       addr+0(FP), AX
	PREFETCHT0 (AX)
	RET

TEXT ·PrefetchLines(SB), NOSPLIT, $0-16
	MOVQ addr+0(FP), AX
	MOVQ lineCount+8(FP), CX

next:
	PREFETCHT0 (AX)
	ADDQ       $64, AX
	DECQ       CX
	JG         next
	RET

TEXT ·PrefetchLinesForWrite(SB), NOSPLIT, $0-16
	MOVQ addr+0(FP), AX
	MOVQ lineCount+8(FP), CX

next:
	BYTE $0x0f; BYTE $0x0d; BYTE $0x08 // PREFETCHW (AX)
	ADDQ $64, AX
	DECQ CX
	JG   next
	RET
