// Package safelog keeps what other programs say from flooding a log or driving a terminal, and a log
// that blocks from holding up its writers.
package safelog

import (
	"strconv"
	"strings"
	"unicode"
)

// maxText is the length at which Text cuts.
const maxText = 2000

// Text returns s as one line of printable characters, of bounded length.
func Text(s string) string {
	var b strings.Builder
	for _, r := range s {
		switch {
		case b.Len() >= maxText:
			return b.String() + "…"
		case unicode.IsPrint(r):
			b.WriteRune(r)
		case r == '\t':
			b.WriteByte(' ')
		default:
			b.WriteString(strings.Trim(strconv.QuoteRuneToASCII(r), "'"))
		}
	}
	return b.String()
}
