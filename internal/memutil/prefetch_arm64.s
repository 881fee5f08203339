#include "textflag.h"

TEXT ·PrefetchLine(SB), NOSPLIT, $0-8
	MOVD addr+0(FP), R0
	PRFM (R0), PLDL1KEEP
	RET

TEXT ·PrefetchLines(SB), NOSPLIT, $0-16
	MOVD addr+0(FP), R0
	MOVD lineCount+8(FP), R1

next:
	PRFM (R0), PLDL1KEEP
	ADD  $64, R0
	SUBS $1, R1
	BGT  next
	RET

TEXT ·PrefetchLinesForWrite(SB), NOSPLIT, $0-16
	MOVD addr+0(FP), R0
	MOVD lineCount+8(FP), R1

next:
	PRFM (R0), PSTL1KEEP
	ADD  $64, R0
	SUBS $1, R1
	BGT  next
	RET
