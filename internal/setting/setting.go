// Package setting fills in and checks the numbers of a Config.
package setting

import (
	"cmp"
	"fmt"
)

// Default replaces a zero value with its default, and refuses a negative one by name.
func Default[T ~int | ~int64](name string, value *T, standard T) error {
	if *value < 0 {
		return fmt.Errorf("the setting %s is negative", name)
	}
	*value = cmp.Or(*value, standard)
	return nil
}
