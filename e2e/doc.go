// Package e2e runs the real postrider and helpdesk programs as processes. Its
// helpers are for any test that needs them.
//
// [Start] gives a [Process] that can be stopped, killed and started again.
// [StartHelpdesk] starts the tickets service, a relay and the reporting service.
// A [Client] drives tickets through their lives over HTTP, and checks the report
// against them.
package e2e
