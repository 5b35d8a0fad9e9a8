package demo

import (
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"golang.org/x/term"
)

// A printer writes the demo's output, in colour if that goes to a terminal.
type printer struct {
	w        io.Writer
	colour   bool
	headings int
}

func newPrinter(w io.Writer) *printer {
	file, ok := w.(*os.File)
	return &printer{w: w, colour: ok && term.IsTerminal(int(file.Fd())) && os.Getenv("NO_COLOR") == "" && os.Getenv("TERM") != "dumb"}
}

func (p *printer) heading(format string, args ...any) {
	p.headings++
	p.closing("%d. %s", p.headings, fmt.Sprintf(format, args...))
}

// closing is a heading with no number.
func (p *printer) closing(format string, args ...any) {
	fmt.Fprintf(p.w, "\n%s\n\n", p.styled("1", fmt.Sprintf(format, args...)))
}

func (p *printer) line(format string, args ...any) { fmt.Fprintf(p.w, "   "+format+"\n", args...) }

func (p *printer) green(text string) string { return p.styled("32", text) }
func (p *printer) red(text string) string   { return p.styled("31", text) }

func (p *printer) styled(style, text string) string {
	if !p.colour {
		return text
	}
	return "\x1b[" + style + "m" + text + "\x1b[0m"
}

func bar(part float64) string {
	const width = 20
	done := int(part * width)
	return "[" + strings.Repeat("#", done) + strings.Repeat(".", width-done) + "]"
}

func milliseconds(d time.Duration) string { return fmt.Sprintf("%.0f ms", d.Seconds()*1000) }
