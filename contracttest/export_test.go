package contracttest

var CIVariables = ciVariables
