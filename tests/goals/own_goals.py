"""Goals as a user would write them."""

from pipeline.goals.goal import Goal


class Letter(Goal):
    """One of some letters comes next."""

    letters: str = "aeiou"

    def selects(self, text):
        return text in set(self.letters)

    def score(self, answers):
        return answers.loss[:, -1], answers.margin[:, -1]

    def check(self, answers):
        return answers[-1].margins[0], None


class Likelier(Letter):
    """Those letters together are likelier than the target."""

    def score(self, answers):
        lead = answers.log_likelihood[:, 1] - answers.log_likelihood[:, 0]
        return -lead, lead

    def check(self, answers):
        target, letters = (sum(answer.log_probabilities) for answer in answers)
        return letters - target, None


class Faulty(Letter):
    fault: str

    def selects(self, text):
        return text.isdigit(1) if self.fault == "selects" else super().selects(text)

    def score(self, answers):
        return (answers.loss, answers.margin) if self.fault == "score" else super().score(answers)

    def check(self, answers):
        return answers[7] if self.fault == "check" else super().check(answers)


class Listing(Letter):
    words: list[str]
