// Package spelling guesses what a mistyped word was meant to be.
package spelling

import "strings"

// Nearest returns the word of valid that typed is most like, or "" if it is like none.
func Nearest(typed string, valid []string) string {
	typed = strings.ToLower(typed[:min(len(typed), 64)])
	best, least := "", len(typed)/3+2
	for _, word := range valid {
		if d := distance(typed, word); d < least {
			best, least = word, d
		}
	}
	if best != "" {
		return best
	}
	// A word with a part added or left out, such as num_layers.
	for _, word := range valid {
		if len(word) > len(best) && len(typed) > 2 && (strings.Contains(typed, word) || strings.Contains(word, typed)) {
			best = word
		}
	}
	return best
}

// distance counts the insertions, deletions, changes and swaps of neighbours that turn a into b.
func distance(a, b string) int {
	d := make([][]int, len(a)+1)
	for i := range d {
		d[i] = make([]int, len(b)+1)
		for j := range d[i] {
			switch {
			case i == 0 || j == 0:
				d[i][j] = i + j
			case a[i-1] == b[j-1]:
				d[i][j] = d[i-1][j-1]
			default:
				d[i][j] = 1 + min(d[i-1][j], d[i][j-1], d[i-1][j-1])
				if i > 1 && j > 1 && a[i-1] == b[j-2] && a[i-2] == b[j-1] {
					d[i][j] = min(d[i][j], 1+d[i-2][j-2])
				}
			}
		}
	}
	return d[len(a)][len(b)]
}
