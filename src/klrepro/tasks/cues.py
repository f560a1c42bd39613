"""The words with which a text turns to something else, concludes, checks itself or changes its mind."""

import re

_SPEAKERS = ("Human", "User", "Assistant", "System", "用户", "助手")
_TITLES = ("Q", "Question", "Problem", "Exercise", "Example", "Task", "Instruction", "问题", "题目")
_SPEAKS = r"[*\]>]{0,2}(?::(?![ *$]{0,4}\d)|[ \t]{0,4}\n)"  # before a number, it is an item of a list
_TURNS = (
    r"<(?:\|[^<>\n]{1,30}\||/s|eos|end_of_turn|think)>",
    r"\[INST\]",
    r"You are an? (?:\w{1,20} ){0,3}(?:AI|assistant)\b",
    *(rf"{name[0]}(?<![a-z,] .)(?i:{name[1:]}){_SPEAKS}" for name in _SPEAKERS),
    r"\n(?<=[nrtm]\n)(?:" + "|".join(rf"(?<={name}\n)(?<! {name}\n)" for name in map(str.lower, _SPEAKERS[:4])) + ")",
    r":(?:(?<=\nuser:)|(?<=\nhuman:))",
)
_TASKS = ("Find", "Calculate", "Compute", "Determine", "Solve")
_QUESTIONS = (
    r"\?",
    r"\"(?=####\")",  # the prompt's instruction
    *(rf"{verb[0]}(?<=[a-z]\. .){verb[1:]} [^\n=:.]{{1,200}}\." for verb in _TASKS),
    rf", (?:then )?(?:{'|'.join(_TASKS).lower()}) [^\n=:.]{{1,200}}\.",
)
_HEADINGS = [rf"{title[0]}(?i:{title[1:]})[ #]{{0,2}}\d{{0,3}}\*{{0,2}}(?:[:\]]|(?=\n))" for title in _TITLES]
TURN, HEADING = (re.compile("|".join(patterns)) for patterns in (_TURNS, _HEADINGS))
# Each branch begins with a plain and rare character, which lets `re` skip ahead: that is several times as fast.
OPENING = re.compile("|".join([*_TURNS, *_HEADINGS, *_QUESTIONS]))

_START = r"(?:^|(?<=[.!?。]))[\W_]{0,8}"
CONCLUSION = re.compile(
    rf"{_START}(?:(?:So|Therefore|Thus|Hence|In total|In all|Altogether)\b|所以|因此)|nswer is|^A:|\*\*\$?\d", re.M
)
VERDICT = re.compile(r"(?:Therefore|Thus|Hence),? [^\n]{1,300}?[.!](?!\d)")
HYPOTHESIS = re.compile(rf"{_START}(?:If|Had|Suppose|For example|Similarly)\b", re.M)

_CHECKERS = ("Let's", "Let us", "Let me", "We can", "To", "As a", "Quick", "Sanity")
_CHECKS = [rf"{who} (?:double.|quickly )?(?:check|verify|confirm)(?! how)" for who in _CHECKERS]
_CHECKS += [r"Check\*{0,2}:", "Checking", "Double.check", "Verif", "验算", "检验"]
CHECK = re.compile("|".join(_CHECKS))
ASIDE = re.compile("|".join([*_CHECKS, "```[a-z]", r"Note\b", "Indeed"]))

DOUBT = re.compile(
    r"[^A-Z]{0,60}(?:No[,.]|(?:But|However)(?!,? (?:what )?if)|Hmm|Sorry|Hold on|On second|Let(?: me|'s) re|Round)"
)
SECOND_THOUGHT = re.compile(
    r"\b(?:Wait(?! (?:time|for|list))\b|(?:But|Oh|No),? wait|Oops|Actually|[Cc]orrect(?:ed)? answer(?: is| should|:))"
    r"|等等"
)
RETRACTION = re.compile(
    r"(?i:(?:that|this)(?:'s| is| was) (?:wrong|incorrect|not (?:right|correct))|I made an? (?:mistake|error)"
    r"|my mistake|I mis(?:read|calc|count)|correction:)|不对"
)

QUANTITY = re.compile(r"\d[\d,./]*|\b(?i:two|three|four|five|six|seven|eight|nine|ten|twelve|twenty|twice|half)\b")
WORD = re.compile(r"[^\W\d]{4,}")
# Three words, four characters of a script without spaces, or a calculation.
NEW_MATTER = re.compile(r"[^\W\d]{2} \S{1,30} [^\W\d]{2}|[\u3040-\ud7a3]{4}|\d ?[+*\u00d7÷] ?\d|\d ?[-/] ?\d{1,9} ?=")
