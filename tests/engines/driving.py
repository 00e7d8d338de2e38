def generate(driver, prompts, sampling, seeds):
    return driver.collect(driver.submit(prompts, sampling, seeds))
