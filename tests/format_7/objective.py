from robertax.objectives import LanguageModelling, Sums, cross_entropy, sum_where


class Squared(LanguageModelling):
    def __call__(self, model, batch):
        (logits, targets, used), _ = self.predict(model, batch)
        return Sums(*sum_where(used, cross_entropy(logits, targets) ** 2), {})
